"""Fake tensors that keep their identity as real ones do: across devices, and by their address."""

import itertools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.parameter import UninitializedTensorMixin, is_lazy

from ...capture.frames import is_users
from ...common.patches import Patches, returns

_ADDRESS = "fusecheck_address"
# No process has memory this high, so that native code which reads it stops at once.
_FIRST_ADDRESS, _SPACING = 1 << 58, 1 << 38


def keep_identities(patches: Patches, mode: Any) -> None:
    patches.wrap(torch.nn.Module, "_apply", _convert_in_place)
    allow_swapping(patches)
    patches.wrap(torch.Tensor, "__setattr__", _set_attribute)
    patches.wrap(UninitializedTensorMixin, "materialize", _materialize)
    _give_addresses(patches, mode)


def allow_swapping(patches: Patches) -> None:
    """Module.to refuses to swap parameters that are weakly referenced, as all fake tensors are."""
    patches.replace(torch.utils, "weakref", SimpleNamespace(getweakrefs=returns([])))


def _convert_in_place(stock: Callable[..., Any], module: Any, fn: Any, recurse: bool = True) -> Any:
    """`Module.cuda()` keeps each parameter's identity, which tied weights and optimisers need."""
    for child in module.children() if recurse else ():
        child._apply(fn)
    # Swapping is on only here, since it changes what FSDP and load_state_dict do.
    before = torch.__future__.get_swap_module_params_on_conversion()
    on_host = any(x.is_cpu for x in module.parameters(recurse=False))
    torch.__future__.set_swap_module_params_on_conversion(before or on_host)
    try:
        with Patches() as patches:
            _leave_lazy_tensors_on_host(patches, module, fn)
            return stock(module, fn, recurse=False)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(before)


def _leave_lazy_tensors_on_host(patches: Patches, module: Any, fn: Any) -> None:
    """Keep lazy tensors on the host, since only their class marks them. Each moves once made."""
    for table in (module._parameters, module._buffers):
        for name, lazy in [(name, x) for name, x in table.items() if is_lazy(x)]:
            lazy.fusecheck_like = fn(getattr(lazy, "fusecheck_like", lazy.data))
            patches.callback(table.__setitem__, name, lazy)
            table[name] = None


def _materialize(stock: Callable[..., None], lazy: Any, shape: Any, *args: Any, **k: Any) -> None:
    like = vars(lazy).pop("fusecheck_like", None)
    stock(lazy, shape, *args, **k)
    if like is not None:
        lazy.data = like.new_empty(shape)


def _set_attribute(stock: Callable[..., None], tensor: Any, name: str, value: Any) -> None:
    is_plain = name == "data" and not hasattr(value, "__tensor_flatten__")
    if is_plain and isinstance(tensor, FakeTensor) != isinstance(value, FakeTensor):
        _become(tensor, value)
    else:
        stock(tensor, name, value)


@torch._disable_dynamo
def _become(tensor: Any, value: torch.Tensor) -> None:
    """`tensor.data = value` between the host and the GPU, whose tensors differ in their class."""
    new, grad = value.detach(), tensor.grad if tensor.is_leaf else None
    if isinstance(tensor, torch.nn.Parameter):
        new = torch.nn.Parameter(new, tensor.requires_grad)
    else:
        new.requires_grad_(tensor.requires_grad)
    vars(new).update(users_attributes(tensor))
    hooks = {x: getattr(tensor, x) for x in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    tensor.__class__, new.__class__ = type(new), type(tensor)
    tensor.__dict__, new.__dict__ = vars(new), vars(tensor)
    torch._C._swap_tensor_impl(tensor, new)
    for name, registered in hooks.items():
        if registered:
            setattr(tensor, name, registered)
    if grad is not None and grad.shape == tensor.shape:
        tensor.grad = grad.to(tensor.device, tensor.dtype)


def users_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    torchs = {*vars(tensor.detach()), "_is_param"}
    own = (name for name in vars(tensor) if name not in torchs and "dynamo" not in name)
    return {name: vars(tensor)[name] for name in own}


def _give_addresses(patches: Patches, mode: Any) -> None:
    """Libraries tell tied weights by their addresses. torch itself knows that fakes have none."""
    addresses = itertools.count(_FIRST_ADDRESS, _SPACING)

    def storage_of(stock: Callable[..., Any], tensor: Any) -> Any:
        storage = stock(tensor)
        if tensor.fake_mode is mode and not hasattr(storage, _ADDRESS):
            setattr(storage, _ADDRESS, next(addresses))
        return storage

    def storages_address(stock: Callable[..., int], storage: Any) -> int:
        return getattr(storage, _ADDRESS) if _is_told(storage) else stock(storage)

    def tensors_address(stock: Callable[..., int], tensor: Any) -> int:
        if tensor.fake_mode is not mode or not _is_told(storage := tensor.untyped_storage()):
            return stock(tensor)
        return getattr(storage, _ADDRESS) + tensor.storage_offset() * tensor.element_size()

    patches.wrap(FakeTensor, "untyped_storage", storage_of)
    patches.wrap(torch.UntypedStorage, "data_ptr", storages_address)
    patches.wrap(FakeTensor, "data_ptr", tensors_address)


def _is_told(storage: Any) -> bool:
    """Whether the caller, three frames up beyond the wrappers, gets the invented address."""
    if not hasattr(storage, _ADDRESS):
        return False
    file = sys._getframe(3).f_code.co_filename
    return is_users(file) or "/torch/distributed/" in file or file.endswith("/torch/storage.py")
