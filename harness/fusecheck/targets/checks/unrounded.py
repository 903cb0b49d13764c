"""Eager execution without the roundings between ops, which is how a fused kernel computes.

Every tensor keeps its dtype, so the program runs as written. Beside each result of an op that could
be fused lies a float64 shadow, and the next such op reads that. Casts to 8-bit types still round.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from ...common.schemas import mutated_arguments

_WIDENED = (torch.float16, torch.bfloat16, torch.float32)
_LEFT_ALONE = ("attention", "_scaled_mm", "cudnn", "empty")


class Unrounded(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._shadows = WeakIdKeyDictionary()  # Storage -> its elements, in float64.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind is not torch.Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented  # Let DTensor and the like turn it into ops on plain tensors.
        result = func(*args, **kwargs)
        if func.namespace == "c10d":  # These write in place, though their schemas do not say so.
            self._forget(tree_leaves(args))
        elif func._schema.is_mutable:
            self._forget(mutated_arguments(func, args, kwargs))
        elif _can_widen(func):
            self._recompute(func, args, kwargs, result)
        return result

    def _forget(self, values: Any) -> None:
        for tensor in filter(torch.is_tensor, values):
            self._shadows.pop(tensor.untyped_storage(), None)

    def _recompute(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        wide_args, wide_kwargs = tree_map(self._widen, (args, kwargs))
        try:
            exact = tree_leaves(func(*wide_args, **wide_kwargs))
        except RuntimeError:  # No float64 kernel.
            return
        inputs = {id(x.untyped_storage()) for x in tree_leaves(args) if torch.is_tensor(x)}
        for rounded, wide in zip(tree_leaves(result), exact, strict=False):
            if not torch.is_tensor(rounded) or id(rounded.untyped_storage()) in inputs:
                continue
            if rounded.shape == wide.shape and 0 not in rounded.stride():
                rounded.copy_(wide)
                if rounded.dtype in _WIDENED:
                    storage = rounded.untyped_storage()
                    flat = wide.new_zeros(storage.nbytes() // rounded.element_size())
                    _like(flat, rounded).copy_(wide)
                    self._shadows[storage] = rounded.dtype, flat

    def _widen(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return torch.float64 if value in _WIDENED else value
        if not torch.is_tensor(value) or value.dtype not in _WIDENED:
            return value
        dtype, flat = self._shadows.get(value.untyped_storage(), (None, None))
        return _like(flat, value) if dtype == value.dtype else value.double()


def _like(flat: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _can_widen(func: Any) -> bool:
    return (
        func.namespace == "aten"
        and not func.is_view
        and torch.Tag.nondeterministic_seeded not in func.tags
        and not any(word in func.__name__ for word in _LEFT_ALONE)
    )
