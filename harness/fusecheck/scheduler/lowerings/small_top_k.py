"""A router's softmax, top k and renormalisation take five launches.

Defect: `topk` is a call to ATen, which selects by radix and then sorts. Nothing fuses with it, and
for a few of some dozen experts it takes several times as long as all the work around it.

Cause: Inductor has no lowering for `topk`.

Fix: for up to 8 of up to 1024, pack each value and its position into one integer, and take k
maxima, each below the last. These are ordinary reductions, which fuse with their neighbours.

Safe because: the integers are ordered as ATen orders floats, with NaN above all. Among equal values
the first ones are chosen, and they are put in the order in which ATen's GPU kernels leave them. All
that precedes the top k is rounded for those that follow it, as if the call were still there.

Limit: that order was checked on a GPU with torch 2.11, whose kernels for it 2.8 and 2.14 also ship.
Torch 2.16 decomposes a small top k itself, which is then left to it.

Upstream: sglang#2278.
"""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import ops
from torch.fx import Node

from ..compat.protocols import Box, Element, Loader
from ..failures import fired
from ..rounding import note_call
from .table import lowered, lowers
from .top_k_order import sorted_as_by_aten

aten = torch.ops.aten
_SLOT_BITS, _POSITION_BITS = 3, 10
_MOST_CHOSEN, _LONGEST_ROW = 1 << _SLOT_BITS, 1 << _POSITION_BITS
_BITS_AND_KEY = {
    torch.float32: (torch.int32, torch.int64),
    torch.bfloat16: (torch.int16, torch.int32),
    torch.float16: (torch.int16, torch.int32),
}


@lowers([aten.topk.default])
def lower(
    node: Node, x: Box, k: sympy.Expr, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    sizes, device = x.get_size(), x.get_device()
    if (
        device.type != "cuda"
        or torch.version.hip
        or x.get_dtype() not in _BITS_AND_KEY
        or not sizes
    ):
        return None
    is_static = all(isinstance(size, int | sympy.Integer) for size in (k, sizes[-1]))
    is_along_rows = dim in (-1, len(sizes) - 1) and 0 not in sizes
    if not (
        is_static and is_along_rows and 0 < k <= _MOST_CHOSEN and k < sizes[-1] <= _LONGEST_ROW
    ):
        return None
    fired(__name__)
    packing = _Packing(x.get_dtype(), largest)

    def pointwise(dtype: torch.dtype, width: sympy.Expr, element: Loader) -> Box:
        ranges = [*sizes[:-1], sympy.Integer(width)]
        return ir.Pointwise.create(device=device, dtype=dtype, inner_fn=element, ranges=ranges)

    x.realize()  # Each round reads `x`. All rounds become one kernel, so `x` need not reach memory.
    value_at = x.make_loader()
    rounds: list[Any] = []

    def below(limit_at: Any) -> Any:
        def element(at: list[sympy.Expr]) -> Element:
            key = packing.key(value_at(at), at[-1])
            if limit_at is None:
                return key
            return ops.where(ops.lt(key, limit_at(at[:-1])), key, packing.least)

        return pointwise(packing.dtype, sizes[-1], element)

    for _ in range(k):
        best = lowered(aten.amax, below(rounds[-1] if rounds else None), [-1])
        best.realize()
        if not rounds:
            note_call(best.get_operation_name())
        rounds.append(best.make_loader())

    def value(at: list[sympy.Expr]) -> Element:
        keys = [best_at(at[:-1]) for best_at in rounds]
        which = ops.index_expr(at[-1], torch.int32)
        if not sorted:
            which = _field(_pick(_gathered(keys, packing), which), 0, _SLOT_BITS)
        return packing.value(_pick(keys, which))

    def position(at: list[sympy.Expr]) -> Element:
        items = _gathered([best_at(at[:-1]) for best_at in rounds], packing)
        items = sorted_as_by_aten(items, _in_order) if sorted else items
        item = _pick(items, ops.index_expr(at[-1], torch.int32))
        return ops.to_dtype(_field(item, 2 * _SLOT_BITS, _POSITION_BITS), torch.int64)

    return pointwise(x.get_dtype(), k, value), pointwise(torch.int64, k, position)


def _gathered(keys: Sequence[Element], packing: "_Packing") -> list[Element]:
    """An item for each key, in the order in which ATen gathers them.

    From its highest bit an item has: whether it ties with the last, its position, how many distinct
    values are better, and its place among `keys`.
    """
    items: list[Element] = []
    better = _int(0)
    for slot, key in enumerate(keys):
        if slot:
            better = ops.add(better, ops.to_dtype(packing.differ(keys[slot - 1], key), torch.int32))
        is_last = ops.to_dtype(ops.eq(packing.rank(key), packing.rank(keys[-1])), torch.int32)
        item = ops.add(ops.mul(is_last, _int(_LONGEST_ROW)), packing.position(key))
        for part in (better, _int(slot)):
            item = ops.add(ops.mul(item, _int(_MOST_CHOSEN)), part)
        # The last item is in its place already.
        for at in range(slot if slot < len(keys) - 1 else 0):
            items[at], item = ops.minimum(items[at], item), ops.maximum(items[at], item)
        items.append(item)
    return items


def _in_order(first: Element, second: Element) -> tuple[Element, Element]:
    mask = _int((_MOST_CHOSEN - 1) << _SLOT_BITS)
    is_better = ops.lt(ops.bitwise_and(first, mask), ops.bitwise_and(second, mask))
    return ops.where(is_better, first, second), ops.where(is_better, second, first)


def _pick(items: Sequence[Element], which: Element) -> Element:
    picked = items[0]
    for number, item in enumerate(items[1:], 1):
        picked = ops.where(ops.eq(which, _int(number)), item, picked)
    return picked


def _field(item: Element, lowest: int, bits: int) -> Element:
    return ops.bitwise_and(ops.bitwise_right_shift(item, _int(lowest)), _int((1 << bits) - 1))


def _int(number: int) -> Element:
    return ops.constant(number, torch.int32)


class _Packing:
    """A value in the upper half of an integer, and its position, counted down, in the lower."""

    def __init__(self, floats: torch.dtype, largest: bool) -> None:
        self._floats, self._largest = floats, largest
        self._bits, self.dtype = _BITS_AND_KEY[floats]
        self._half, self._top = torch.iinfo(self._bits).bits, torch.iinfo(self._bits).max

    @property
    def least(self) -> Element:
        return self._number(torch.iinfo(self.dtype).min + 1)

    def key(self, value: Element, position: sympy.Expr) -> Element:
        bits = ops.to_dtype(ops.to_dtype_bitcast(value, self._bits, self._floats), self.dtype)
        rank = ops.where(ops.isnan(value), self._number(self._top), self._ordered(bits))
        rank = rank if self._largest else ops.bitwise_not(rank)
        upper = ops.bitwise_left_shift(rank, self._number(self._half))
        counted_down = ops.index_expr(2 * _LONGEST_ROW - 1 - position, torch.int32)
        return ops.bitwise_or(upper, ops.to_dtype(counted_down, self.dtype))

    def rank(self, key: Element) -> Element:
        return ops.bitwise_right_shift(key, self._number(self._half))

    def differ(self, first: Element, second: Element) -> Element:
        """Whether a sort sees two keys as unequal. The zeros rank as 0 and -1, but are equal."""
        ranks = self.rank(first), self.rank(second)
        are_zeros = ops.and_(ops.eq(ranks[0], self._number(0)), ops.eq(ranks[1], self._number(-1)))
        return ops.and_(ops.ne(*ranks), ops.logical_not(are_zeros))

    def value(self, key: Element) -> Element:
        rank = self.rank(key)
        bits = self._ordered(rank if self._largest else ops.bitwise_not(rank))
        return ops.to_dtype_bitcast(ops.to_dtype(bits, self._bits), self._floats, self._bits)

    def position(self, key: Element) -> Element:
        lower = ops.bitwise_and(ops.bitwise_not(key), self._number(_LONGEST_ROW - 1))
        return ops.to_dtype(lower, torch.int32)

    def _ordered(self, bits: Element) -> Element:
        """Map a float's bits to an integer that sorts as the float does, or back again."""
        mirrored = ops.bitwise_xor(bits, self._number(self._top))
        return ops.where(ops.lt(bits, self._number(0)), mirrored, bits)

    def _number(self, number: int) -> Element:
        return ops.constant(number, self.dtype)
