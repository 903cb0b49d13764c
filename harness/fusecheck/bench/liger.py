"""Finding the op of Liger that a workload computes, by trying those that fit its tensors."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..targets.checks.state import State
from ..workload import Case

Call = tuple[Callable[..., Any], list[torch.Tensor]]

_EPSILON = 1e-5
_MOST_DISTANCE = 0.02
"""The bound is loose, since it only identifies the op, whose epsilon and roundings may differ."""


def same_op(case: Case) -> Call | None:
    if not importlib.util.find_spec("liger_kernel"):
        return None
    state = State(case)
    expected = _tensors(case.fn(*case.args))
    state.restore()
    for op, args in _candidates([x for x in state.tensors.values() if x.is_cuda], expected):
        with suppress(RuntimeError, AssertionError, ValueError):  # Liger refuses very wide rows.
            actual = _tensors(op(*args))
            if len(actual) == len(expected) and all(map(_is_close, actual, expected)):
                return op, args
    return None


def _candidates(tensors: list[torch.Tensor], outputs: list[torch.Tensor]) -> Iterator[Call]:
    from liger_kernel.transformers import functional as liger

    if not outputs or outputs[0].dim() < 2 or outputs[0].element_size() < 2:
        return
    rows = [x for x in tensors if (x.shape, x.dtype) == (outputs[0].shape, outputs[0].dtype)]
    vectors = [x for x in tensors if x.shape == outputs[0].shape[-1:]]
    ops = (
        (liger.liger_rms_norm, 1, 1),
        (liger.liger_layer_norm, 1, 2),
        (liger.liger_fused_add_rms_norm, 2, 1),
        (liger.liger_swiglu, 2, 0),
        (liger.liger_softmax, 1, 0),
    )
    for op, row_count, vector_count in ops:
        if len(rows) >= row_count and len(vectors) >= vector_count:
            extra = [_EPSILON] if vector_count else []
            args = [*rows[:row_count], *vectors[:vector_count]]
            yield (lambda *args, op=op, extra=extra: op(*args, *extra)), args


def _tensors(outputs: Any) -> list[torch.Tensor]:
    return [x.detach().clone() for x in tree_leaves(outputs) if isinstance(x, torch.Tensor)]


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    wide = expected.float()
    return bool((actual.float() - wide).norm() <= _MOST_DISTANCE * wide.norm())
