"""Fake GPU tensors that have real data on the CPU.

The compiler sees the same fake tensors as in any run without a GPU, so it generates the same code.
Each fake storage carries a real one, and every op on such tensors is computed there.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ..checks.dry_run import MeteredMode
from ..overrides import overridden
from . import CannotInterpret
from .host import run_on_cpu

_CPU = torch.device("cpu")
_PLAIN = (FakeTensor, torch.Tensor, torch.nn.Parameter)


def data_of(value: Any) -> Any:
    """The CPU tensor that shares a fake tensor's data. Any other value is returned as it is."""
    if not isinstance(value, FakeTensor):
        return value
    storage = getattr(value.untyped_storage(), "fusecheck_data", None)
    if storage is None:
        raise CannotInterpret("a tensor comes from an op that is only traced without a GPU")
    with unset_fake_temporarily():
        return _laid_out_as(value, storage)


def _laid_out_as(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    view = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


class DataBridge:
    """One trip from fake tensors to their data and back, which keeps aliases as they are."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._storages: dict[int, torch.UntypedStorage] = {}

    def to_data(self, value: Any) -> Any:
        data = data_of(value)
        if data is not value:
            self._storages[data.untyped_storage()._cdata] = value.untyped_storage()
        return data

    def to_fake(self, data: torch.Tensor, device: torch.device) -> FakeTensor:
        real = data.untyped_storage()
        storage = self._storages.get(real._cdata)
        with unset_fake_temporarily():
            if storage is None:
                storage = torch.UntypedStorage(real.nbytes(), device="meta")
                storage.fusecheck_data = real
                self._storages[real._cdata] = storage
            return FakeTensor(self._mode, _laid_out_as(data, storage), device)


class BackedMode(MeteredMode):
    """Computes each op on the data, under the dispatch mode `inner` if there is one."""

    inner: AbstractContextManager[object] | None = None

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.races: list[str] = []
        """What the interpreted kernels have shown."""

    def allocating(self) -> AbstractContextManager[None]:
        """Serve those who ask for GPU memory outside this mode, as autograd does for zeros."""

        def allocate(op: Any, *args: Any, **kwargs: Any) -> Any:
            with self:
                return op(*args, **kwargs)

        ops = torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default
        return overridden("CUDA", {op.name(): partial(allocate, op) for op in ops})

    @torch.compiler.disable  # Ops between two graphs run while Dynamo is looking for frames.
    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, HigherOrderOperator):
            raise CannotInterpret(f"eager runs the higher-order op {func.name()}")
        if any(kind not in _PLAIN for kind in types):
            return NotImplemented  # DTensor and the like come back with plain tensors.
        if self.meter or func.namespace == "prim" or torch.Tag.inplace_view in func.tags:
            return super().dispatch(func, types, args, kwargs)
        device = _result_device(tree_leaves((args, kwargs)), kwargs.get("device"))
        if device.type == "meta":
            return super().dispatch(func, types, args, kwargs)
        bridge, given = DataBridge(self), {}

        def to_data(tensor: torch.Tensor) -> torch.Tensor:
            data = bridge.to_data(tensor)
            if func._schema.is_mutable:
                given[id(data)] = tensor
            return data

        def to_fake(data: Any) -> Any:
            if not isinstance(data, torch.Tensor):
                return data
            if (tensor := given.get(id(data))) is None:
                return bridge.to_fake(data, device)
            if tensor.shape != data.shape:  # An `out=` argument that the op has resized.
                FakeTensorMode.dispatch(
                    self, torch.ops.aten.resize_.default, types, (tensor, data.shape), {}
                )
            return tensor

        args, kwargs = tree_map_only(torch.Tensor, to_data, (args, kwargs))
        with self.inner or nullcontext():
            result = run_on_cpu(func, args, kwargs)
        return tree_map(to_fake, result)


def _result_device(values: Iterable[Any], asked_for: torch.device | None) -> torch.device:
    if asked_for is not None:
        return torch.device(asked_for)
    devices = (value.fake_device for value in values if isinstance(value, FakeTensor))
    return next((device for device in devices if device.type != "cpu"), _CPU)
