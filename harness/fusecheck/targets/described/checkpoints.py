"""Loading checkpoints onto a described GPU, and keeping its invented values out of them."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ...capture.frames import users_frame
from ...scheduler.patches import Patches, arguments_of
from .tensors import holds_invented_values

SAVERS = {
    "torch": ("save",),
    "torch.distributed.checkpoint": ("save", "async_save", "save_state_dict"),
    "safetensors.torch": ("save_file",),
}
"""Each of these functions takes the state first."""


def skip_saving(patches: Patches, module: Any, note: Callable[[str], None]) -> None:
    """A checkpoint of invented values could replace a real one, or be resumed from."""

    def save(name: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state = args[0] if args else list(kwargs.values())
        if module is torch and not any(map(_is_invented, tree_leaves(state))):
            return stock(*args, **kwargs)
        frame = users_frame()
        where = f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
        note(f"{module.__name__}.{name}{where} was skipped: the values are invented")
        done: Future[None] = Future()
        done.set_result(None)
        return done if name == "async_save" else None

    for name in SAVERS[module.__name__]:
        if hasattr(module, name):
            patches.wrap(module, name, partial(save, name))


def _is_invented(value: Any) -> bool:
    if isinstance(value, torch.nn.Module):
        return any(map(_is_invented, value.state_dict().values()))
    return isinstance(value, torch.Tensor) and holds_invented_values(value)


def load_through_host(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`torch.load` makes storages on the device, and a fake tensor cannot be built on one."""
    place = kwargs.pop("map_location", args[1] if len(args) > 1 else None)
    file = arguments_of(stock, args, kwargs)["f"]
    kwargs.pop("f", None)
    loaded = stock(file, "cpu", *args[2:], **kwargs)
    if isinstance(place, str | torch.device):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(place), loaded)
    return loaded
