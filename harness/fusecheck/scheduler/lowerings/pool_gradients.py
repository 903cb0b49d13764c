"""A pool's backward gives wrong gradients, or fails to compile.

Defects: with `ceil_mode`, an average pool's gradient is silently too small in windows that reach
past the padding. A pool whose size, stride or padding is a list of one number fails to compile.
On a GPU, an adaptive max-pool with uneven windows can silently take the wrong elements.

Cause: the lowering divides by the whole window, where eager divides by its part within the padded
input. And it asserts that each list has a number for each dimension. The adaptive pool's masks
are right, but ptxas can miscompile them: with its optimiser off, the fault is gone.

Fix: leave the gradient of such an average pool and such an adaptive pool to eager, and spell short
lists out.

Safe because: eager's kernel is the definition, and it repeats a single number itself. A pool whose
windows are known to fit stays stock's.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor.lowering import fallback_handler
from torch._inductor.virtualized import V
from torch.fx import Node

from ..compat.protocols import Box
from ..failures import fired
from .table import lowered, lowers

aten = torch.ops.aten
_AVERAGES = {aten.avg_pool2d_backward.default: 2, aten.avg_pool3d_backward.default: 3}
_DIMENSIONS = {**_AVERAGES, aten.max_pool2d_with_indices_backward.default: 2}


@lowers(_AVERAGES)
def lower_average(node: Node, gradient: Box, x: Box, *options: Any) -> Box | None:
    count = _AVERAGES[node.target]
    sizes, strides, paddings = (_spelled_out(each, count) for each in options[:3])
    ceil_mode, counts_padding, divisor = (*options[3:], None)[:3]
    lengths, windows = x.get_size()[-count:], gradient.get_size()[-count:]
    sides = zip(lengths, windows, sizes, strides or sizes, paddings or [0] * count, strict=True)
    fits = V.graph.sizevars.statically_known_leq
    if not (ceil_mode and counts_padding and divisor is None) or all(
        fits((number - 1) * stride + size, length + 2 * padding)
        for length, number, size, stride, padding in sides
    ):
        return None
    fired(__name__)
    return fallback_handler(node.target, add_to_fallback_set=False)(gradient, x, *options)


@lowers([aten.adaptive_max_pool2d.default])
def lower_adaptive(node: Node, x: Box, sizes: Sequence[int]) -> Sequence[Box] | None:
    """Leave the pool to eager on a GPU. One with even windows is a plain max-pool by now."""
    if x.get_device().type != "cuda":
        return None
    fired(__name__)
    return fallback_handler(node.target, add_to_fallback_set=False)(x, sizes)


@lowers(_DIMENSIONS)
def lower_with_pairs(node: Node, gradient: Box, x: Box, *options: Any) -> Box | None:
    spelled = tuple(_spelled_out(each, _DIMENSIONS[node.target]) for each in options)
    if all(a is b for a, b in zip(spelled, options, strict=True)):
        return None
    fired(__name__)
    return lowered(node.target, gradient, x, *spelled)


def _spelled_out(option: Any, count: int) -> Any:
    return [*option] * count if isinstance(option, Sequence) and len(option) == 1 else option
