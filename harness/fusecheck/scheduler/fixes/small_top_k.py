"""A router's softmax, top k and renormalisation take five launches.

Defect: `topk` is a call to ATen, which selects by radix and then sorts. Nothing fuses with it, and
for a few of some dozen experts it takes several times as long as all the work around it.

Cause: Inductor has no lowering for `topk`.

Fix: for up to 8 of up to 1024, pack each value and its position into one integer, and take k
maxima, each below the last. These are ordinary reductions, which fuse with their neighbours.

Safe because: the integers are ordered as ATen orders floats, with NaN above all. Among equal values
the first ones are chosen, as by ATen's GPU kernel.

Limit: equal values come in the order of their positions. ATen leaves that order open. Torch 2.16
decomposes a small top k itself, which is then left to it.

Upstream: sglang#2278.
"""

from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import ops
from torch.fx import Node

from ..lowerings import lowered, override
from ..patches import Patches

aten = torch.ops.aten
_MOST_CHOSEN, _LONGEST_ROW = 8, 1024
_BITS_AND_KEY = {
    torch.float32: (torch.int32, torch.int64),
    torch.bfloat16: (torch.int16, torch.int32),
    torch.float16: (torch.int16, torch.int32),
}


def install(patches: Patches) -> None:
    override(patches, [aten.topk.default], _lower)


def _lower(
    node: Node, x: Any, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    sizes, device = x.get_size(), x.get_device()
    if device.type != "cuda" or x.get_dtype() not in _BITS_AND_KEY or not sizes:
        return None
    is_static = all(isinstance(size, int | sympy.Integer) for size in (k, sizes[-1]))
    is_along_rows = dim in (-1, len(sizes) - 1) and 0 not in sizes
    if not (
        is_static and is_along_rows and 0 < k <= _MOST_CHOSEN and k < sizes[-1] <= _LONGEST_ROW
    ):
        return None
    packing = _Packing(x.get_dtype(), largest)

    def pointwise(dtype: torch.dtype, width: Any, element: Any) -> Any:
        ranges = [*sizes[:-1], sympy.Integer(width)]
        return ir.Pointwise.create(device=device, dtype=dtype, inner_fn=element, ranges=ranges)

    x.realize()  # Each round reads it. All are one kernel, so it need not reach memory.
    value_at = x.make_loader()
    rounds: list[Any] = []

    def below(limit_at: Any) -> Any:
        def element(at: list[Any]) -> Any:
            key = packing.key(value_at(at), at[-1])
            if limit_at is None:
                return key
            return ops.where(ops.lt(key, limit_at(at[:-1])), key, packing.least)

        return pointwise(packing.dtype, sizes[-1], element)

    for _ in range(k):
        best = lowered(aten.amax, below(rounds[-1] if rounds else None), [-1])
        best.realize()
        rounds.append(best.make_loader())

    def chosen(at: list[Any]) -> Any:
        key, rank = rounds[0](at[:-1]), ops.index_expr(at[-1], torch.int32)
        for number in range(1, k):
            is_it = ops.eq(rank, ops.constant(number, torch.int32))
            key = ops.where(is_it, rounds[number](at[:-1]), key)
        return key

    return (
        pointwise(x.get_dtype(), k, lambda at: packing.value(chosen(at))),
        pointwise(torch.int64, k, lambda at: packing.position(chosen(at))),
    )


class _Packing:
    """A value in the upper half of an integer, and its position, counted down, in the lower."""

    def __init__(self, floats: torch.dtype, largest: bool) -> None:
        self._floats, self._largest = floats, largest
        self._bits, self.dtype = _BITS_AND_KEY[floats]
        self._half, self._top = torch.iinfo(self._bits).bits, torch.iinfo(self._bits).max

    @property
    def least(self) -> Any:
        return self._number(torch.iinfo(self.dtype).min + 1)

    def key(self, value: Any, position: sympy.Expr) -> Any:
        bits = ops.to_dtype(ops.to_dtype_bitcast(value, self._bits, self._floats), self.dtype)
        rank = ops.where(ops.isnan(value), self._number(self._top), self._ordered(bits))
        rank = rank if self._largest else ops.bitwise_not(rank)
        upper = ops.bitwise_left_shift(rank, self._number(self._half))
        counted_down = ops.index_expr(2 * _LONGEST_ROW - 1 - position, torch.int32)
        return ops.bitwise_or(upper, ops.to_dtype(counted_down, self.dtype))

    def value(self, key: Any) -> Any:
        rank = ops.bitwise_right_shift(key, self._number(self._half))
        bits = self._ordered(rank if self._largest else ops.bitwise_not(rank))
        return ops.to_dtype_bitcast(ops.to_dtype(bits, self._bits), self._floats, self._bits)

    def position(self, key: Any) -> Any:
        lower = ops.bitwise_and(ops.bitwise_not(key), self._number(_LONGEST_ROW - 1))
        return ops.to_dtype(lower, torch.int64)

    def _ordered(self, bits: Any) -> Any:
        """Negative floats count the other way. Doing this twice undoes it."""
        mirrored = ops.bitwise_xor(bits, self._number(self._top))
        return ops.where(ops.lt(bits, self._number(0)), mirrored, bits)

    def _number(self, number: int) -> Any:
        return ops.constant(number, self.dtype)
