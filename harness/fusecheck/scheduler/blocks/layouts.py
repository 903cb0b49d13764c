"""Steering how Triton spreads a block over its threads."""

from collections.abc import Collection

import sympy

from ...costs.device import VECTOR_BYTES, WARP
from .ir import Apply, Cast, Indexed, Load, Value, Where, needed_for
from .tiling import Tiling

_WIDEST = 4
"""A vector of wider elements would leave a thread only a few bytes of the narrow ones."""


def common_vector(tiling: Tiling) -> int | None:
    """The adjacent elements that a thread should have, if a large load is not of the widest type.

    Triton would give a thread 16 bytes of that load. The threads' loads of a wider type would then
    lie apart, and a value that is stored in two widths would be computed twice.
    """
    program, fastest = tiling.program, tiling.dims[-1]
    if program.dots or program.transposes or tiling.peeling or _is_divided(tiling):
        return None
    widths = {
        access: access.stored_as.itemsize
        for access in program.large_accesses
        if program.axes.strides(access.index).get(fastest.axes[-1]) == 1
    }
    widest = max(widths.values(), default=0)
    if widest > _WIDEST or not any(isinstance(x, Load) and widths[x] < widest for x in widths):
        return None
    length = VECTOR_BYTES // widest
    return length if length < fastest.block else None


def _is_divided(tiling: Tiling) -> bool:
    """Whether an index divides the fastest dimension.

    Triton finds vectors behind a division only if it takes the whole dimension to be adjacent.
    """
    (*slower, axis), program = tiling.dims[-1].axes, tiling.program
    indices = (x.index for x in program.values if isinstance(x, Indexed))
    rests = (sympy.expand(x - program.axes.strides(x).get(axis, 0) * axis) for x in indices)
    return bool(slower) or any(rest.has(axis) for rest in rests)


def broadcast_loads(tiling: Tiling) -> dict[Load, frozenset[sympy.Symbol]]:
    """The loads that should span more axes than they vary along, each with those axes.

    Triton spreads a [1, 128] load over 128 threads. A sum of anything computed from that load is
    then taken across warps, through shared memory, which doubles a norm's instructions. A load of
    the whole block's shape is laid out like the data, and its copies come from L1.
    """
    program, fastest = tiling.program, tiling.dims[-1]
    sums = [x for x in program.values if fastest in tiling.dims_of(x.reduced)]
    if not sums or (tiling.loop and tiling.loop in tiling.dims_of(sums[0].reduced)):
        return {}
    whole, threads = sums[0].axes | sums[0].reduced, WARP * tiling.warps
    vector = VECTOR_BYTES // program.large_accesses[0].stored_as.itemsize
    if fastest.block >= min(threads * vector, tiling.block_of(whole)):
        return {}
    return {
        load: whole
        for load in needed_for(sums, program.values)
        if isinstance(load, Load)
        and tiling.dims_of(load.axes) == [fastest]
        and _only_joins(load, whole, tiling)
    }


def _only_joins(load: Load, whole: Collection[sympy.Symbol], tiling: Tiling) -> bool:
    """Whether nothing but arithmetic sees the load before it meets a value of the whole shape."""
    dims = {*tiling.dims_of(whole)}
    larger: set[Value] = {load}
    for value in tiling.program.values:
        if not larger.isdisjoint(value.inputs) and not dims <= {*tiling.dims_of(value.axes)}:
            if not isinstance(value, Apply | Cast | Where):
                return False
            larger.add(value)
    return True
