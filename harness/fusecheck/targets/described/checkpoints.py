"""Saving and loading the tensors of a described GPU. The sandbox keeps the files to the program."""

import dataclasses
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from ...common.patches import Patches, arguments_of
from . import values
from .identities import users_attributes

_placing: ContextVar[Any] = ContextVar("map_location", default=None)
_GPU_MARK = "fusecheck_device"


def save_and_load_tensors(patches: Patches, mode: Any) -> None:
    patches.wrap(FakeTensor, "__reduce_ex__", partial(_as_shape, mode))
    # Otherwise `copy.copy` would go through pickling, and the copy would share no memory.
    FakeTensor.__copy__ = lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad)
    patches.callback(delattr, FakeTensor, "__copy__")
    patches.wrap(torch, "load", _load_through_host)
    patches.wrap(torch._utils, "_rebuild_tensor", _rebuild_and_move)
    patches.enter_context(torch.serialization.safe_globals([invented_tensor]))


def _as_shape(mode: Any, stock: Callable[..., Any], tensor: Any, protocol: int) -> Any:
    """Invented values are not stored, so a checkpoint is small, and no real run can load it."""
    if tensor.fake_mode is not mode:
        return stock(tensor, protocol)
    known = None if values.is_invented(tensor) else values.known(tensor)
    layout = tuple(tensor.shape), tensor.stride(), tensor.dtype, str(tensor.device)
    kind = tensor.requires_grad, isinstance(tensor, torch.nn.Parameter)
    known = None if known is None else known.clone()
    return invented_tensor, (*layout, *kind, known, users_attributes(tensor))


def invented_tensor(
    shape: tuple[int, ...],
    stride: tuple[int, ...],
    dtype: torch.dtype,
    device: str,
    requires_grad: bool,
    is_parameter: bool,
    known: torch.Tensor | None,
    attributes: dict[str, Any],
) -> torch.Tensor:
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device=device)
    if known is not None:
        values.keep(tensor, known.cpu(), invented=False)
    place = torch.device(_destination(device, torch.UntypedStorage()))
    if place.type == "meta":
        tensor = torch.empty_strided(shape, stride, dtype=dtype, device=place)
    tensor = torch.nn.Parameter(tensor.to(place), False) if is_parameter else tensor.to(place)
    vars(tensor).update(attributes)
    return tensor.requires_grad_(requires_grad)


def _load_through_host(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`torch.load` makes storages on the device, and a fake tensor cannot be built on one."""

    def mark(storage: Any, saved_on: str) -> Any:
        setattr(storage, _GPU_MARK, _destination(saved_on, storage))
        return storage

    given = arguments_of(stock, args, kwargs)
    more = given.pop("pickle_load_args", {})
    token = _placing.set(given["map_location"])
    try:
        return stock(**{**given, "map_location": mark}, **more)
    finally:
        _placing.reset(token)


def _rebuild_and_move(stock: Callable[..., Any], storage: Any, *args: Any) -> torch.Tensor:
    tensor = stock(storage, *args)
    return tensor.to(getattr(storage._untyped_storage, _GPU_MARK, tensor.device))


def _destination(saved_on: str, storage: Any) -> Any:
    """Where `map_location` puts what was saved on that device."""
    place = _placing.get()
    if isinstance(place, dict):
        return place.get(saved_on, saved_on)
    if not callable(place):
        return place or saved_on
    with Patches() as patches:  # Such a function calls `storage.cuda(N)`, which needs a driver.
        patches.replace(
            torch.UntypedStorage,
            "cuda",
            lambda _, device=None, **more: torch.empty(0, device="cuda").cuda(device),
        )
        moved = place(storage, saved_on)
    return saved_on if moved is None else moved.device


def plan_checkpoints_alone(patches: Patches, checkpoint: Any) -> None:
    """`torch.distributed.checkpoint` shares out its work, and the other ranks may not be there."""

    def share_out(stock: Callable[..., Any], ranks: Any, step: str, *a: Any, **k: Any) -> Any:
        given = arguments_of(stock, (ranks, step, *a), k)
        own = given["map_fun"]()
        if not hasattr(own, "items"):
            return stock(ranks, step, lambda: own, given["reduce_fun"])
        plans = [dataclasses.replace(own, items=[]) for _ in range(ranks.get_world_size())]
        plans[ranks.rank] = own
        return given["reduce_fun"](plans)[ranks.rank]

    def validate(stock: Callable[..., Any], plans: Any, metadata: Any) -> Any:
        """The other ranks' shards are missing by design."""
        return stock(plans, dataclasses.replace(metadata, state_dict_metadata={}))

    def stage(stock: Callable[..., Any], stager: Any, tensor: Any, *args: Any, **k: Any) -> Any:
        """A save in the background first copies each storage, and a fake one has no bytes."""
        is_fake = isinstance(tensor, FakeTensor)
        return tensor.detach().cpu() if is_fake else stock(stager, tensor, *args, **k)

    if staging := getattr(checkpoint, "_state_dict_stager", None):
        patches.wrap(staging.StateDictStager, "_offload_tensor", stage)
    patches.wrap(checkpoint.utils._DistWrapper, "reduce_scatter", share_out)
    patches.wrap(checkpoint.default_planner, "_validate_global_plan", validate)
