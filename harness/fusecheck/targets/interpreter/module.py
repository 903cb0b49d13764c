"""A module of output code that runs, unchanged, on the data behind fake tensors."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from ..checks import output_code
from . import CannotInterpret
from .host import OnHost
from .launch import InterpretedKernel
from .tensors import BackedMode, DataBridge, data_of


class InterpretedModule:
    """`outputs` are the graph's example results, which say what device each belongs on."""

    def __init__(
        self, code: str, constants: Mapping[str, Any], outputs: Sequence[Any], mode: BackedMode
    ) -> None:
        self._code, self._constants, self._mode = code, dict(constants), mode
        self._devices = [getattr(output, "device", None) for output in outputs]
        self._call: Callable[[list[Any]], Sequence[Any]] | None = None

    def call(self, inputs: list[Any]) -> list[Any]:
        bridge = DataBridge(self._mode)
        with unset_fake_temporarily():
            self._call = self._call or self._load()
            data = [bridge.to_data(value) for value in inputs]
            inputs.clear()
            with OnHost():
                results = self._call(data)
        return [
            bridge.to_fake(result, device or result.device) if torch.is_tensor(result) else result
            for result, device in zip(results, self._devices, strict=True)
        ]

    def _load(self) -> Callable[[list[Any]], Sequence[Any]]:
        scope = output_code.load(
            self._code, partial(InterpretedKernel, self._mode.races), multi_kernel=_cannot_choose
        )
        scope.update({name: data_of(value) for name, value in self._constants.items()})
        for device in ("cuda", "cpu", "cpu_pinned"):
            scope[f"empty_strided_{device}"] = _unwritten
        return scope["call"]


def _cannot_choose(*args: Any, **kwargs: Any) -> NoReturn:
    raise CannotInterpret("multi_kernel chooses among kernels by timing them")


def _unwritten(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor with all bits set, which reads as NaN in every float type that may view it."""
    tensor = torch.empty_strided(size, stride, dtype=dtype, device="cpu")
    tensor.untyped_storage().fill_(1 if dtype == torch.bool else 0xFF)
    return tensor
