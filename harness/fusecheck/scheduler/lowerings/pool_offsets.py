"""A max-pool's backward spends its time on turning offsets into indices.

Defect: the backward of a 3 x 3 pool with stride 2, as in ResNet and AlexNet, takes over a hundred
instructions for each element, and three times as long as its bytes do.

Cause: the forward saves each maximum's offset in its window. For every element and every window
over it, the backward checks that offset, divides it into a row and a column, makes those an index
into the image, and compares that with the element's own.

Fix: compare the offset with the one that the element has in that window. It is the same for all
channels.

Safe because: within a window, offsets and indices match one to one, and the same gradients are
added in the same order.

Limit: windows that do not overlap gain nothing, and stay stock's. By torch 2.14, Inductor
scatters the gradient with atomics instead, which stays as it is.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor import inductor_prims, ir
from torch._inductor.virtualized import V, ops
from torch.fx import Node
from torch.utils._sympy.functions import FloorDiv

from ..compat.protocols import Box, Element
from ..failures import fired
from .table import lowers

aten = torch.ops.aten
_MOST_WINDOWS = 9


class _Side(NamedTuple):
    """The windows along the height, or along the width."""

    size: int
    stride: int
    padding: int
    count: sympy.Expr

    @property
    def overlap(self) -> int:
        return math.ceil(self.size / self.stride)

    def window(self, at: sympy.Expr, back: int) -> tuple[Element, Element, Element]:
        """One window that may cover `at`: its number, the offset of `at`, and whether it does.

        `back` counts backwards from the last window that begins at or before `at`.
        """

        def number(value: Any) -> Element:
            return ops.index_expr(sympy.sympify(value), torch.int32)

        which = FloorDiv(at + self.padding, self.stride) - back
        within = number(at + self.padding - which * self.stride)
        nearest = ops.minimum(ops.maximum(number(which), number(0)), number(self.count - 1))
        is_in = ops.and_(ops.eq(nearest, number(which)), ops.lt(within, number(self.size)))
        return ops.indirect_indexing(nearest, self.count, False, False), within, is_in


@lowers([inductor_prims._low_memory_max_pool_offsets_to_indices])
def remember_offsets(node: Node, offsets: Box, sizes: Any, image: Any, *window: Any) -> None:
    _saved()[node] = offsets, [*map(_pair, (sizes, *window))]


def _saved() -> dict[Any, tuple[Any, list[Any]]]:
    """For the indices of each pool: its offsets, and its windows' shape."""
    saved: dict[Any, Any] = vars(V.graph).setdefault("fusecheck_pools", {})
    return saved


@lowers([aten.max_pool2d_with_indices_backward.default])
def lower(node: Node, gradient: Box, x: Box, *window: Any) -> Box | None:
    shape = [_pair(numbers) for numbers in (window[0], window[1] or window[0], *window[2:4])]
    sizes, strides, paddings, dilations = shape
    offsets, of_offsets = _saved().get(node.args[-1], (None, None))
    is_static = all(type(number) is int for pair in shape for number in pair)
    if offsets is None or of_offsets != shape:
        return None
    if x.get_device().type != "cuda" or not is_static or dilations != [1, 1]:
        return None
    sides = [
        _Side(*x) for x in zip(sizes, strides, paddings, gradient.get_size()[-2:], strict=True)
    ]
    if not 1 < sides[0].overlap * sides[1].overlap <= _MOST_WINDOWS:
        return None
    fired(__name__)
    gradient.realize_hint()
    result = _gathered(gradient, offsets, sides, x)
    if len(node.users) > 1:  # Otherwise each user would gather again.
        result.realize()
    is_channels_last = any(map(_is_channels_last, (x, gradient, offsets)))
    return ir.ExternKernel.require_channels_last(result) if is_channels_last else result


def _is_channels_last(tensor: Box) -> bool:
    strides = tensor.maybe_get_stride() or []
    return len(strides) == 4 and strides[1] == 1


def _pair(numbers: Any) -> list[Any]:
    given = list(numbers) if isinstance(numbers, Sequence) else [numbers]
    return given * 2 if len(given) == 1 else given


def _gathered(gradient: Box, offsets: Box, sides: Sequence[_Side], x: Box) -> Box:
    gradient_at, offset_at = gradient.make_loader(), offsets.make_loader()

    def element(at: list[sympy.Expr]) -> Element:
        total = ops.constant(0, torch.float32)
        rows, columns = (
            [side.window(place, back) for back in reversed(range(side.overlap))]
            for side, place in zip(sides, at[-2:], strict=True)
        )
        for (row, down, in_row), (column, across, in_column) in itertools.product(rows, columns):
            own = ops.add(ops.mul(down, ops.constant(sides[1].size, torch.int32)), across)
            own = ops.where(ops.and_(in_row, in_column), own, ops.constant(-1, torch.int32))
            window = [*at[:-2], row, column]
            is_largest = ops.eq(ops.to_dtype(offset_at(window), torch.int32), own)
            total = ops.where(is_largest, ops.add(total, gradient_at(window)), total)
        return total

    return ir.Pointwise.create(
        device=x.get_device(), dtype=x.get_dtype(), inner_fn=element, ranges=x.get_size()
    )
