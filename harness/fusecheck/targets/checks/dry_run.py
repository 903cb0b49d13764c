"""Measuring memory without a GPU: running on fake tensors, and counting their storages."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves

from ...common.errors import UsageError
from ...common.patches import returns
from . import output_code


class Meter:
    def __init__(self) -> None:
        self.held = self.peak = 0

    def add(self, storage: torch.UntypedStorage) -> None:
        size = int(storage.nbytes())
        self.held += size
        self.peak = max(self.peak, self.held)
        weakref.finalize(storage, self._release, size)

    def _release(self, size: int) -> None:
        self.held -= size


class MeteredMode(FakeTensorMode):
    """Tells `meter`, if there is one, of each storage that an op creates on the GPU."""

    supports_higher_order_operators = True
    meter: Meter | None = None
    _within_op = False

    @torch.compiler.disable  # Ops between two graphs run while Dynamo is looking for frames.
    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, HigherOrderOperator):
            raise UsageError(f"measuring the memory of {func.name()} needs the cuda target")
        # An op's shapes may be worked out with other ops, whose results no GPU would hold.
        if self.meter is None or self._within_op:
            return super().dispatch(func, types, args, kwargs)
        self._within_op = True
        try:
            result = super().dispatch(func, types, args, kwargs)
        finally:
            self._within_op = False
        given = _gpu_storages((args, kwargs))
        for key, storage in _gpu_storages(result).items():
            if key not in given:
                self.meter.add(storage)
        return result


def _gpu_storages(values: Any) -> dict[int, torch.UntypedStorage]:
    tensors = (x for x in tree_leaves(values) if isinstance(x, FakeTensor))
    storages = (x.untyped_storage() for x in tensors if x.fake_device.type == "cuda")
    return {storage._cdata: storage for storage in storages}


def without_kernels(code: str, constants: Mapping[str, Any]) -> Callable[[list[Any]], Any]:
    """The module's `call` for fake tensors: it allocates and frees, and launches nothing."""
    idle = SimpleNamespace(run=returns(None))
    scope = output_code.load(
        code, returns(idle), multi_kernel=returns(idle), cpp_pybinding=returns(returns(None))
    )
    scope.update({name: returns(None) for name in scope if name.startswith("assert_")})
    scope.update({name: lambda tensor: tensor for name in scope if name.endswith("_misaligned")})
    scope.update(
        constants,
        empty_strided_cuda=partial(_allocate, "cuda"),
        empty_strided_cpu=partial(_allocate, "cpu"),
        empty_strided_cpu_pinned=partial(_allocate, "cpu"),
        reinterpret_tensor=_reinterpret,
    )
    return scope["call"]


def _allocate(device: str, size: Sequence[int], stride: Sequence[int], dtype: Any) -> Any:
    return torch.empty_strided(size, stride, dtype=dtype, device=device)


def _reinterpret(tensor: Any, size: Sequence[int], stride: Sequence[int], offset: int = 0) -> Any:
    return tensor.detach().as_strided(size, stride, tensor.storage_offset() + offset)
