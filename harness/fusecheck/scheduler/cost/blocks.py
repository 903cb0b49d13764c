"""The work of a block kernel."""

import math
from collections import Counter
from typing import Any

from ...costs.device import SECTOR_BYTES, VECTOR_BYTES, WARP
from ...costs.work import Work, side_by_side
from ..blocks import ir
from ..blocks.dims import Role
from ..blocks.kernels import Kernels
from ..blocks.matmul.tiling import MatmulTiling
from ..blocks.program import WORKSPACE, estimate
from ..blocks.tiling import Tiling
from ..blocks.traffic import traffic
from .indices import divisions_in
from .matmuls import work_of_tiling

_TALL = 1024
"""In shorter columns, neighbouring programs read the same pages of DRAM at about the same time."""
_NAMES = {
    ir.Cast: "to_dtype",
    ir.Where: "where",
    ir.Reduce: "reduction",
    ir.OnlineSum: "online_sum",
    ir.Position: "index",
    ir.Lookup: "indirect",
}


def works_of(kernels: Kernels) -> list[Work]:
    works = [side_by_side([*map(work_of, tilings)]) for tilings in kernels.launches]
    workspace = 4 * estimate(kernels.workspace_width * kernels.main.splits)
    works[0].written += workspace
    works[-1].read += workspace
    return works


def work_of(tiling: Tiling) -> Work:
    if isinstance(tiling, MatmulTiling):
        return work_of_tiling(tiling)
    program, loop, threads = tiling.program, tiling.loop, WARP * tiling.warps
    work = Work("block", rows=max(1, estimate(tiling.programs)), warps=tiling.warps)
    work.registers, work.is_pipelined = tiling.live_registers / threads, tiling.is_pipelined
    passes = 1
    repeats: Counter[ir.Value] = Counter()
    if loop:
        work.steps = math.ceil(estimate(loop.blocks) / max(1, estimate(tiling.splits)))
        passes = max(1, len(program.loading_passes(loop.axes)))
        repeats.update(x for each in program.computed_in_passes(loop.axes) for x in each)
    work.elements = work.rows * work.steps * tiling.block
    stored = {store.buffer for store in program.stores}
    sizes = traffic(program.nests, stored)
    work.written = sum(size for name, size in sizes.items() if name in stored)
    work.read = sum(sizes.values()) - work.written
    work.reread = (passes - 1) * work.read
    if _walks_down_columns(tiling):
        work.narrow = work.read + work.written + work.reread

    def times(value: ir.Value) -> float:
        """How often `value` is computed. Each thread computes its own copy of a broadcast one."""
        axes = value.axes | value.reduced
        in_loop = loop and not (axes.isdisjoint(loop.axes) and tiling.hoists)
        steps = work.steps * max(1, repeats[value]) if in_loop else 1
        vector = min(8, tiling.dims[-1].block) if tiling.dims[-1] in tiling.dims_of(axes) else 1
        copies = min(threads * vector, max(tiling.block, threads))
        count = max(tiling.block_of(axes), copies) * work.rows * steps
        # A thread's neighbouring elements share what differs only by a mask on their position.
        return count / vector if _unguarded_axes(value).isdisjoint(tiling.dims[-1].axes) else count

    divisions: set[object] = set()
    for value in program.values:
        if isinstance(value, ir.Access):
            _count_access(work, tiling, value, times(value), sizes[value.buffer])
        elif name := value.op if isinstance(value, ir.Apply) else _NAMES.get(type(value)):
            is_wide = isinstance(value, ir.Cast) and value.dtype.itemsize == 8
            work.count(
                "to_float64" if is_wide and value.dtype.is_floating_point else name, times(value)
            )
        for division in (
            divisions_in(value.index) - divisions if isinstance(value, ir.Indexed) else ()
        ):
            divisions.add(division)
            is_static = all(part.is_Integer for part in division.args[1:])
            work.count("index_div" if is_static else "dynamic_div", times(value))
    strides = [program.axes.strides(x.index) for x in program.values if isinstance(x, ir.Indexed)]
    # A dimension's index is divided into its axes wherever an access does not step evenly.
    for dim in tiling.dims:
        cuts = {run[0] for each in strides for run in dim.runs(each, program.axes.sizes)[1:]}
        indices = dim.block if dim is tiling.dims[-1] else max(threads, tiling.block / 8)
        for axis in cuts:
            kind = "index_div" if program.axes.sizes[axis].is_Integer else "dynamic_div"
            work.count(kind, indices * work.rows * (work.steps if dim is loop else 1))
    return work


def _walks_down_columns(tiling: Tiling) -> bool:
    *slower, fastest = tiling.dims
    largest = tiling.program.large_accesses[0]
    if fastest.role is not Role.GRID or largest.buffer == WORKSPACE:
        return False
    is_tall = any(dim.role is Role.PERSISTENT and dim.block >= _TALL for dim in slower)
    is_looped = any(dim.role is Role.LOOPED for dim in slower)
    return is_looped or (is_tall and tiling.run_of(largest) <= SECTOR_BYTES)


def _unguarded_axes(value: ir.Value) -> frozenset[Any]:
    if isinstance(value, ir.Lookup):
        return _unguarded_axes(value.operand)
    if isinstance(value, ir.Load) and value.guard:
        return frozenset(value.index.free_symbols).union(*map(_unguarded_axes, value.lookups))
    return value.axes | value.reduced


def _count_access(work: Work, tiling: Tiling, access: ir.Access, times: float, size: int) -> None:
    program, item = tiling.program, access.stored_as.itemsize
    strides, fastest = program.axes.strides(access.index), tiling.dims[-1]
    is_large = access in program.large_accesses and access.buffer != WORKSPACE
    if 1 not in strides.values():
        work.scalars += times
        is_apart = bool(strides or access.lookups) and fastest.axes[-1] in {
            *strides,
            *(x for y in access.lookups for x in y.axes),
        }
        work.scattered += times * is_apart
        return
    run = tiling.run_of(access)
    if program.interleaves and run == item:
        work.scalars += times
        return
    if is_large and not access.lookups:
        wasted = size * max(0, SECTOR_BYTES / run - 1)
        work.read, work.written = (
            (work.read, work.written + wasted)
            if isinstance(access, ir.Store)
            else (work.read + wasted, work.written)
        )
    along = next(axis for axis, stride in strides.items() if stride == 1)
    (dim,) = tiling.dims_of([along])
    adjoining = next(x for x in dim.runs(strides, program.axes.sizes) if along in x)
    lengths = [math.prod(program.axes.sizes[axis] for axis in adjoining)]
    lengths += [stride for axis, stride in strides.items() if axis not in adjoining]
    is_vector = run >= VECTOR_BYTES and all(estimate(x) * item % VECTOR_BYTES == 0 for x in lengths)
    is_vector |= tiling.peeling is not None and access in tiling.peeling.accesses
    if is_large and along not in fastest.axes and fastest.block > 1:
        work.transposed += times * item
    elif is_vector:
        work.vector_bytes += times * item
    else:
        work.scalars += times
