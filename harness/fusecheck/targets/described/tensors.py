"""Eager torch on a described GPU: host tensors stay real, and only CUDA tensors are fake.

No mode is active around the program. The CUDA kernels of `empty` and `empty_strided` return fake
tensors, and the other factories, `.cuda()` and `.to()` all end in those two.
"""

import copy
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    UnsupportedOperatorException,
    unset_fake_temporarily,
)
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_leaves, tree_map_only

from ...common.patches import Patches, returns
from ..overrides import overridden
from . import collectives, values
from .cuda_only_ops import SHAPES, call_cudnn_rnn_directly
from .identities import keep_identities

aten = torch.ops.aten
_ALLOCATORS = (
    *(aten.empty.memory_format, aten.empty_strided.default),
    # These allocate without the two above, or fill a tensor that is fake by then.
    *(aten._efficientzerotensor.default, aten.tril_indices.default, aten.triu_indices.default),
)
_READS = (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default)
_NEEDS_DATA = (DataDependentOutputException, DynamicOutputShapeException)
_PLAIN = FakeTensor, torch.Tensor, torch.nn.Parameter
_COLLECTIVES = "torch.distributed._functional_collectives"


def fake_cuda_tensors(patches: Patches, mode: Any, tracked: values.Values) -> None:
    """Until `patches` close, CUDA tensors are fake tensors of `mode`."""
    mode.values = tracked
    patches.callback(delattr, mode, "values")
    patches.replace(mode, "dispatch", _Dispatch(mode, tracked))
    patches.replace(mode, "allow_fallback_kernels", False)
    patches.replace(mode, "shape_env", None)  # Eager sizes are plain numbers.
    allocate_in(patches, mode)
    _read_through(patches, mode, tracked)
    # torch.tensor(..., device="cuda") turns fake tensors off: let it build on the host, then move.
    patches.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
    torch._C._set_only_lift_cpu_tensors(True)
    keep_identities(patches, mode)
    call_cudnn_rnn_directly(patches)
    patches.wrap(torch.nn.init, "_no_grad_trunc_normal_", _without_redrawing)
    # Otherwise optimisers silently choose their one-tensor-at-a-time form.
    for owner in (_foreach_utils, sys.modules["torch.optim.optimizer"]):
        owner._foreach_supported_types.append(FakeTensor)
        patches.callback(owner._foreach_supported_types.remove, FakeTensor)


class _Dispatch(threading.local):
    """Takes the place of the mode's `dispatch`, and sees each eager op once."""

    within_op = False

    def __init__(self, mode: Any, tracked: values.Values) -> None:
        self._mode, self._values = mode, tracked
        if threading.current_thread() is not threading.main_thread():  # Each thread runs this.
            tracked.on_other_thread()

    @torch._disable_dynamo  # Ops between two graphs run while Dynamo is looking for frames.
    def __call__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stock = type(self._mode).dispatch
        is_plain = all(issubclass(kind, FakeTensor) for kind in types)
        is_op = isinstance(func, OpOverload) and func.namespace != "prim"
        if self.within_op or not is_plain or not is_op:
            return stock(self._mode, func, types, args, kwargs or {})
        self.within_op = True
        try:
            return self._run(func, types, args, kwargs or {})
        finally:
            self.within_op = False

    def _run(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        args = tuple(map(_without_subclass, args))
        if func in _READS or (func is aten.copy_.default and not isinstance(args[0], FakeTensor)):
            return self._on_host(func, args, kwargs)
        if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
            return None  # Invented gradients are finite.
        if func.name() == "_c10d_functional::_wrap_tensor_autograd":
            # Its fake kernel returns a plain tensor, but Dynamo guards on AsyncCollectiveTensor.
            return sys.modules[_COLLECTIVES].AsyncCollectiveTensor(args[0])
        if func.namespace == "c10d":
            with unset_fake_temporarily():
                return collectives.run(func, args, self._values.note_invention)
        if func.overloadpacket in SHAPES and not kwargs:
            return SHAPES[func.overloadpacket](*args)
        if "generator" in kwargs:  # No numbers are drawn, and some fake kernels refuse a generator.
            kwargs = {**kwargs, "generator": None}
        if func is aten.index.Tensor:
            args = (args[0], self._without_masks(args[1]))
        try:
            result = type(self._mode).dispatch(self._mode, func, types, args, kwargs)
        except (*_NEEDS_DATA, UnsupportedOperatorException, RuntimeError) as error:
            needs_data = isinstance(error, (*_NEEDS_DATA, UnsupportedOperatorException))
            if func.namespace != "aten" or not (needs_data or _has_data_dependent_shape(func)):
                raise
            return self._on_host(func, args, kwargs)
        with unset_fake_temporarily():
            if func.namespace in collectives.FUNCTIONAL:
                collectives.follow_functional(func, args, result)
            else:
                values.follow(func, args, kwargs, result)
            if isinstance(result, FakeTensor) and result.fake_device.type == "cpu":
                host = torch.empty_strided(
                    result.shape, result.stride(), dtype=result.dtype, device="cpu"
                )
                source = args[0] if func is aten._to_copy.default else result
                return self._values.copy_to_host(host, source, is_new=True)
        return result

    def _without_masks(self, indices: Any) -> list[Any]:
        """A mask's positions are found on the host, and what it indexes stays fake."""
        plain: list[Any] = []
        for index in indices:
            if index is None or index.dtype not in (torch.bool, torch.uint8):
                plain.append(index)
                continue
            with unset_fake_temporarily():
                positions = self._values.read(index).nonzero().unbind(1)
                invented = isinstance(index, FakeTensor) and values.is_invented(index)
                plain += [self._to_gpu(part, index.device, invented) for part in positions]
        return plain

    def _on_host(self, func: Any, args: Any, kwargs: Any) -> Any:
        """For an op whose result, or its shape, depends on values."""
        with unset_fake_temporarily():
            if func is aten.copy_.default:
                return self._values.copy_to_host(args[0], args[1], is_new=False)
            fakes = [x for x in tree_leaves((args, kwargs)) if isinstance(x, FakeTensor)]
            if func._schema.is_mutable:
                values.forget(fakes)
                return args[0] if func._schema.returns else None
            if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(func.name(), "CPU"):
                raise RuntimeError(f"{func} runs only on a GPU, and torch has no fake impl of it")
            host_args, host_kwargs = values.for_host((args, kwargs), self._values.read)
            device, invented = fakes[0].fake_device, any(map(values.is_invented, fakes))
            result = func(*host_args, **host_kwargs)
            return tree_map_only(torch.Tensor, lambda x: self._to_gpu(x, device, invented), result)

    def _to_gpu(self, host: torch.Tensor, device: torch.device, invented: bool) -> torch.Tensor:
        if device.type == "cpu":
            return host
        with self._mode:
            tensor = torch.empty(host.shape, dtype=host.dtype, device=device)
        values.keep(tensor, host, invented)
        return tensor


def _without_subclass(value: Any) -> Any:
    """Fake tensors refuse to meet a host tensor of a class of the user's, such as an image's."""
    is_subclass = isinstance(value, torch.Tensor) and type(value) not in _PLAIN
    if is_subclass and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        with unset_fake_temporarily(), torch._C.DisableTorchFunctionSubclass():
            return torch.Tensor._make_subclass(torch.Tensor, value)
    return value


def _has_data_dependent_shape(func: Any) -> bool:
    return torch.Tag.dynamic_output_shape in func.tags and func is not aten.index.Tensor


def allocate_in(patches: Patches, mode: Any) -> None:
    def on_fake(op: Any) -> Callable[..., torch.Tensor]:
        @torch._disable_dynamo
        def allocate(*args: Any, **kwargs: Any) -> torch.Tensor:
            if torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python):
                raise RuntimeError("a CUDA tensor was allocated where fake tensors are turned off")
            index = torch.device(kwargs.get("device") or "cuda").index
            device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
            with mode:
                return op(*args, **{**kwargs, "device": device})

        return allocate

    patches.enter_context(overridden("CUDA", {op.name(): on_fake(op) for op in _ALLOCATORS}))


def _read_through(patches: Patches, mode: Any, tracked: values.Values) -> None:
    """Methods that take their values from a tensor without an op."""

    def on_host(stock: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if tensor.fake_mode is not mode:
            return stock(tensor, *args, **kwargs)
        if stock.__name__ == "tolist" or not tensor.dim():
            tracked.on_read(tensor, stock.__name__ != "tolist")
        with unset_fake_temporarily():
            return getattr(tracked.read(tensor), stock.__name__)(*args, **kwargs)

    def cloned(stock: Callable[..., Any], tensor: Any, memo: dict[int, Any]) -> Any:
        if tensor.fake_mode is not mode:
            return stock(tensor, memo)
        clone = memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        for name, value in vars(tensor).items():
            if name not in vars(clone):
                setattr(clone, name, copy.deepcopy(value, memo))
        return clone

    # `torch.tensor([loss, norm])` turns fake tensors off while it reads its elements.
    item = torch._disable_dynamo(lambda tensor: tracked.read(tensor).item())
    patches.enter_context(overridden("CUDA", {aten._local_scalar_dense.default.name(): item}))
    for name in ("tolist", "__format__"):
        patches.wrap(FakeTensor, name, on_host)
    patches.wrap(FakeTensor, "__deepcopy__", cloned)
    # A fake tensor cannot take a class of the user's as well.
    patches.replace(FakeTensor, "as_subclass", lambda tensor, kind: tensor)
    patches.replace(FakeTensor, "record_stream", returns(None))


def _without_redrawing(stock: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Draw once. Newer releases redraw values out of bounds, and invented ones may never fit."""
    if not tensor.is_cuda:
        return stock(tensor, *args, **kwargs)
    with torch.no_grad():
        return tensor.normal_()
