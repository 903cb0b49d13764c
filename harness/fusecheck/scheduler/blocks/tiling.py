"""How large a program's blocks are, and how many threads each gets.

Everything follows from sizes and the device's description, so that a plan can be reproduced. The
constants are the best of sweeps on an H100.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import sympy
from torch.utils._sympy.functions import Min

from ...costs.device import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP, Device
from .dims import Dim, Role, dims_for, stride_along
from .dtypes import Unsupported
from .ir import Access, is_expensive
from .liveness import live_values
from .online import as_online_sum
from .peeling import Peeling, peeling_for
from .program import WORKSPACE, BlockProgram, estimate

_ONE_WARP_BLOCK = 256
_SMALL_BLOCK = 1024
_SHORT_ROW = 128
_WARPS_TO_FILL_AN_SM = 8
"""The warps that hide memory latency on an SM with one resident program."""
_CROWD = 6
"""From this many programs for each SM, each takes at least two steps, since adding up a program's
totals can take as long as a step."""
_THREAD_REGISTERS = 255
_BANK_PADDING = 1.125
_STEP = 8192
"""The elements that an SM should work on in one step of a loop."""


class _LightShape(NamedTuple):
    step: int
    """The elements of a block."""
    per_thread: int
    warps_per_sm: int
    is_pipelined: bool = False


_TILE, _TILE_WIDTH = _LightShape(4096, 32, 32), 64
_LONG_ROW = _LightShape(2048, 16, 64, True)
_MOST_LONG_ROWS = 8
"""The most long rows that one SM works on at a time."""
_REREAD_ROW = _LightShape(16384, 16, 32)
"""This shape takes few rows at a time, so that the second pass finds its row in L2."""
_UNCACHED_ROW = _LightShape(4096, 16, 64)
"""If L2 cannot keep the rows anyway, several small programs on an SM hide each other's waits."""


def _least_padded(size: int, block: int) -> int:
    """`block`, or a narrower one if that would leave over a fifth of the lanes without work."""
    while block > 16 and size < 0.8 * block * math.ceil(size / block):
        block //= 2
    return min(block, 1 << (size - 1).bit_length())


class Tiling:
    max_splits = 1
    """The most programs that share the rows of one column sum."""
    hoists = True
    """Whether what is the same in each step of the loop stays in registers."""
    is_pipelined = False
    peeling: Peeling | None = None
    shared_warps: int | None = None
    """The warps of the launch, if this tiling shares it with others."""
    shared_splits: sympy.Expr | None = None
    """The first tiling's splits, if this is an alternative that fills the same workspace."""
    _per_thread: int | None = None

    def __init__(self, program: BlockProgram, device: Device) -> None:
        self.program, self.device, self.dims = program, device, dims_for(program)
        self._live = live_values(program)
        loops = [dim for dim in self.dims if dim.role in (Role.LOOPED, Role.GRID_STRIDED)]
        self.loop = loops[0] if loops else None
        self._widen_contiguous_dims()
        if not loops and not self._fits(self.live_registers):
            self.loop = self._slowest_dim_to_loop_over()
        if len(loops) > 1 or not self._fits(self.live_registers):
            raise Unsupported("a row does not fit in registers")
        if self.loop is None and self.is_tile:
            self._plan_tile(_TILE)
        elif self.loop is None:
            self._widen_grid_dims()
            if program.repeating_axis is not None:
                self._per_thread = 32  # A thread then uses each sine for four elements.
        elif self.loop.role is Role.GRID_STRIDED and (shape := self._light_shape(self.loop)):
            self._plan_light_loop(self.loop, shape)
        elif self.loop.role is Role.GRID_STRIDED:
            self._plan_grid_stride_loop(self.loop)
        else:
            loop = frozenset(self.loop.axes)
            self.program = program.rewritten(lambda x, values: as_online_sum(x, values, loop))
            (self._plan_long_row if self.is_long_row else self._plan_loop)(self.loop)
        # Triton may spread its threads along one dimension and leave each thread all of another.
        is_small = self.loop is None and self.block <= _SMALL_BLOCK
        if math.prod(dim.block for dim in self.dims) > self.block * (8 if is_small else 1):
            raise Unsupported("no value spans all dimensions")
        if not self.is_within_budget:
            raise Unsupported("its blocks do not fit the device")

    def dims_of(self, axes: Collection[sympy.Symbol]) -> list[Dim]:
        return [dim for dim in self.dims if any(axis in axes for axis in dim.axes)]

    @property
    def places(self) -> dict[Dim, int]:
        """Each dimension's position in the shape of a block."""
        return {dim: at for at, dim in enumerate(self.dims)}

    def block_of(self, axes: Collection[sympy.Symbol]) -> int:
        return math.prod(dim.block for dim in self.dims_of(axes))

    @property
    def is_long_row(self) -> bool:
        """Whether each program loops along one row, which lies along memory."""
        loop = self.loop
        if loop is None or loop.role is not Role.LOOPED or loop is not self.dims[-1]:
            return False
        return all(dim.block == 1 for dim in self.dims[:-1])

    @property
    def is_tile(self) -> bool:
        """Whether it is a large pointwise kernel that gains from blocks of several rows."""
        program = self.program
        if program.kind != "pointwise" or program.repeating_axis is not None or len(self.dims) < 2:
            return False
        is_large = (
            program.elements(program.large_accesses[0].axes) >= _TILE.step * self.device.sm_count
        )
        return is_large and (program.transposes or (program.shares_functions and self.has_vectors))

    @property
    def block(self) -> int:
        """The elements of the largest value."""
        return max(map(self.block_of, self.program.shapes))

    @property
    def live_registers(self) -> float:
        """The registers that a thread block needs for its data, at the worst moment."""
        return max(sum(self.block_of(axes) * width for axes, width in x) for x in self._live)

    @property
    def exchange_bytes(self) -> int:
        """The most shared memory that Triton may take to change a block's layout."""
        return math.ceil(self.block * 4 * self.program.element_words * _BANK_PADDING)

    @property
    def is_within_budget(self) -> bool:
        device = self.device
        return (
            self.live_registers <= device.registers and self.exchange_bytes <= device.shared_bytes
        )

    @property
    def fills_sm(self) -> bool:
        return 4 * self.block > self.device.registers

    @property
    def stages(self) -> int:
        return 3 if self.is_pipelined else 1

    @property
    def splits(self) -> sympy.Expr:
        if self.shared_splits is not None:
            return self.shared_splits
        if self.loop and self.loop.role is Role.GRID_STRIDED:
            return Min(self.max_splits, self.loop.blocks)
        return sympy.S.One

    @property
    def programs(self) -> sympy.Expr:
        return self.splits * sympy.prod(x.blocks for x in self.dims if x.role is Role.GRID)

    @property
    def warps(self) -> int:
        if self.shared_warps:
            return self.shared_warps
        if self._per_thread:
            return max(1, min(self._block_words // (WARP * self._per_thread), 32))
        if self.loop or any(load.buffer == WORKSPACE for load in self.program.loads):
            loops_over_functions = self._has_functions and not self.program.grid_strided
            is_heavy = loops_over_functions or self._would_spill(32)
            return max(1, min(self._block_words // (WARP * (16 if is_heavy else 32)), 16))
        per_thread = 32
        if self._reduces_across_rows():
            # Each further warp adds a row of partial results to exchange. But without vectors,
            # each element needs registers for its address.
            per_thread = 64 if self.has_vectors else 16
            if estimate(self.programs) <= self.device.sm_count:
                per_thread = max(4, min(per_thread, self.block // (WARP * _WARPS_TO_FILL_AN_SM)))
        elif self.block <= _SMALL_BLOCK or estimate(self.programs) < 2 * self.device.sm_count:
            per_thread = 8  # Latency counts, and not throughput.
        elif self.program.is_cheap and self.filled_share < 2 / 3:
            per_thread = 64  # Padding loads nothing, so each thread needs more lanes.
        elif not self.program.is_cheap and self._is_one_wave():
            per_thread = (
                # With one wave, no program computes while another loads, so each needs more warps.
                16
            )
        return max(1, min(self._block_words // (WARP * per_thread), 32))

    @property
    def _has_functions(self) -> bool:
        """Whether it computes an expensive op in each step of its loop."""
        axes = self.loop.axes if self.loop else ()
        return any(is_expensive(x) and not x.axes.isdisjoint(axes) for x in self.program.values)

    def _would_spill(self, per_thread: int) -> bool:
        return self.live_registers * per_thread > _THREAD_REGISTERS * self._block_words

    @property
    def _block_words(self) -> int:
        return self.block * self.program.element_words

    @property
    def evicts_first(self) -> bool:
        """Whether loads get `evict_first`, which helps if the outputs can then stay in L2."""
        program = self.program
        moved = (program.elements(x.axes) * x.stored_as.itemsize for x in program.large_accesses)
        return self.loop is None and sum(moved) <= 2 * self.device.cache_bytes

    def run_of(self, access: Access) -> int:
        """The contiguous bytes that one block of this load or store touches."""
        run, strides = 1, self.program.axes.strides(access.index)
        for dim in sorted(self.dims_of(strides), key=lambda x: stride_along(x.axes[-1], strides)):
            if stride_along(dim.axes[-1], strides) == run:
                run *= min(dim.block, estimate(dim.size))
        return run * access.stored_as.itemsize

    def lies_across(self, access: Access) -> bool:
        """Whether `access` spans the fastest dimension, but is contiguous along another."""
        fastest, strides = self.dims[-1], self.program.axes.strides(access.index)
        adjacent = self.dims_of([axis for axis in strides if strides[axis] == 1])
        return fastest in self.dims_of(strides) and adjacent not in ([], [fastest])

    def steps_over_lanes(self, access: Access) -> bool:
        """Whether `access` is a lookup in which neighbouring lanes lie apart in memory."""
        stride = self.program.axes.strides(access.index).get(self.dims[-1].axes[-1], 1)
        return bool(access.lookups) and stride != 1

    @property
    def has_vectors(self) -> bool:
        """Whether each large access begins on 16 bytes wherever it does not step evenly."""
        axes = self.program.axes
        return all(
            step == 1 or estimate(step) * access.stored_as.itemsize % VECTOR_BYTES == 0
            for access in self.program.large_accesses
            for dim in self.dims
            for run in dim.runs(axes.strides(access.index), axes.sizes)
            for step in [axes.strides(access.index).get(run[-1], 0)]
        )

    def _fits(self, words: float) -> bool:
        """Whether a block with `words` live registers fits an SM.

        Without vector loads, each element needs an address and a mask of its own, so less fits.
        """
        most = self.device.registers // (2 if self.program.is_aligned else 8)
        most //= self.program.element_words**2  # libdevice's float64 routines take registers too.
        has_room = words <= self.device.data_registers and self.block <= most
        return has_room and self.exchange_bytes <= self.device.shared_bytes

    def _reduces_across_rows(self) -> bool:
        """Whether a reduction combines elements that lie apart in memory."""
        firsts = (self.dims_of(x.reduced)[0] for x in self.program.values if x.reduced)
        faster = (dim for first in firsts for dim in self.dims[self.dims.index(first) :])
        skips_a_dim = any(dim.role is Role.GRID for dim in faster)
        return skips_a_dim or any(
            self.dims[-1] not in self.dims_of(x.reduced) for x in self.program.values if x.reduced
        )

    def _is_one_wave(self) -> bool:
        return (
            2 * estimate(self.programs) * self.block <= self.device.sm_count * self.device.registers
        )

    @property
    def filled_share(self) -> float:
        """The share of a block that holds data. The rest is padding."""
        persistent = (dim for dim in self.dims if dim.role is Role.PERSISTENT)
        return math.prod(estimate(dim.size) / dim.block for dim in persistent)

    def _has_room(self) -> bool:
        """Whether a larger block would leave work for every SM, and fit several on each."""
        enough = estimate(self.programs) >= 4 * self.device.sm_count
        return enough and 8 * self.live_registers <= self.device.registers

    def _widen_contiguous_dims(self) -> None:
        """Widen blocks for coalescing.

        DRAM is read in 32-byte sectors, and fastest in 128-byte cache lines.
        """
        wanted = [
            (access, dim)
            for access in self.program.large_accesses
            for dim in self.dims
            if dim.role is Role.GRID
            and self.program.axes.strides(access.index).get(dim.axes[-1]) == 1
        ]
        for access, dim in wanted:
            while self.run_of(access) < SECTOR_BYTES and dim.grow():
                pass
        for access, dim in wanted:
            while self.run_of(access) < LINE_BYTES and self._has_room() and dim.grow():
                pass

    def _widen_grid_dims(self) -> None:
        """Short rows go several to a block, so that each thread has whole vectors to load."""
        for dim in reversed([dim for dim in self.dims if dim.role is Role.GRID]):
            while (
                self.block < (_SMALL_BLOCK if self._has_room() else _ONE_WARP_BLOCK) and dim.grow()
            ):
                pass

    def _plan_tile(self, shape: _LightShape) -> None:
        """Make the tile's rows a cache line or two long, and add rows until the block is full."""
        grid = [dim for dim in self.dims if dim.role is Role.GRID]
        for dim in grid:
            dim.block = 1
        for dim in grid[-1:]:
            dim.block = _least_padded(estimate(dim.size), _TILE_WIDTH)
        strides = [self.program.axes.strides(x.index) for x in self.program.large_accesses]
        # The other dimension of a transpose comes first.
        others = sorted(
            grid[-2::-1], key=lambda dim: all(x.get(dim.axes[-1]) != 1 for x in strides)
        )
        for dim in (*others, *grid[-1:]):
            while self.block < shape.step and dim.grow():
                pass
        self._per_thread = shape.per_thread

    def _slowest_dim_to_loop_over(self) -> Dim | None:
        """Loop over the slowest dimension that lets the rest fit in registers, and return it.

        Each pass then reads that dimension again, from the cache.
        """
        for dim in (dim for dim in self.dims if dim.role is Role.PERSISTENT):
            whole, dim.block = dim.block, 1
            if self._fits(self.live_registers + self.block):
                dim.role = Role.LOOPED
                return dim
            dim.block = whole
        return None

    def _plan_long_row(self, loop: Dim) -> None:
        program, shape = self.program, _LONG_ROW
        self.peeling, step = peeling_for(program, loop), shape.step
        resident = min(math.ceil(estimate(self.programs) / self.device.sm_count), _MOST_LONG_ROWS)
        if resident == 1 or len(program.loading_passes(loop.axes)) > 1:
            shape = _UNCACHED_ROW if resident > 4 and self._overflows_cache(loop) else _REREAD_ROW
            step = shape.step // (1 if program.is_aligned else 2)
        else:  # The fewer rows an SM has, the more warps each of them needs.
            step = max(step, min(step * _MOST_LONG_ROWS // resident, estimate(loop.size) // 16))
        while (
            self._block_words < step
            and 2 * (self.live_registers + self.block) <= self.device.data_registers
            and loop.grow()
        ):
            pass
        self._per_thread = shape.per_thread
        # Triton moves no load ahead of a store unless it pipelines the loop.
        stores = any(not axes.isdisjoint(loop.axes) for axes in program.stores.values())
        self.is_pipelined = shape.is_pipelined and stores and self.can_pipeline(loop, resident)

    def _overflows_cache(self, loop: Dim) -> bool:
        """Whether L2 is too small for two rows on each SM."""
        widest = max(x.stored_as.itemsize for x in self.program.large_accesses)
        return 2 * self.device.sm_count * estimate(loop.size) * widest > self.device.cache_bytes

    def _plan_loop(self, loop: Dim) -> None:
        is_alone = estimate(self.programs) <= self.device.sm_count
        while (
            self._block_words < (2 * _STEP if is_alone else _STEP)
            and 2 * self.exchange_bytes <= self.device.shared_bytes
            and 2 * (self.live_registers + self.block) <= self.device.data_registers
            and (self.program.is_aligned or self.block < _STEP)
            and loop.grow()
        ):
            pass
        self.is_pipelined = is_alone and self.can_pipeline(loop, resident=1)

    def _light_shape(self, loop: Dim) -> _LightShape | None:
        """A shape of many small programs, if heavy arithmetic or short rows call for one."""
        program = self.program
        if program.repeating_axis is not None:
            return _LightShape(2048, 16, 16) if self.block <= 4096 else None
        if not program.reduces_rows:
            if loop is not self.dims[-1]:
                return _LightShape(2048, 16, 32, True)
            return _LightShape(1024, 4 if self._has_functions and not self.has_vectors else 8, 64)
        if not program.is_cheap:
            return _LightShape(1024, 16, 32) if self.block <= 2048 else None
        return _LightShape(2048, 16, 8, True) if self.block <= _SHORT_ROW else None

    def _plan_light_loop(self, loop: Dim, shape: _LightShape) -> None:
        grid = [dim for dim in self.dims if dim.role is Role.GRID]
        for dim in grid[-1:] if self.dims[-1].role is Role.GRID else ():
            widest = LINE_BYTES // min(x.stored_as.itemsize for x in self.program.large_accesses)
            dim.block = _least_padded(estimate(dim.size), min(widest, 64))
        while self._block_words < shape.step and loop.grow():
            pass
        self._per_thread = shape.per_thread
        resident = max(1, shape.warps_per_sm // self.warps)
        others = estimate(sympy.prod(dim.blocks for dim in grid))
        self.max_splits = max(1, resident * self.device.sm_count // max(others, 1))
        is_one_step = loop.size.is_Integer and loop.blocks <= self.max_splits
        if is_one_step and estimate(self.programs) >= _CROWD * self.device.sm_count:
            self.max_splits = math.ceil(int(loop.blocks) / 2)
        # A loop of one step has nothing to overlap, and would only pass through shared memory.
        may_repeat = not loop.size.is_Integer or loop.blocks > self.max_splits
        wants_pipeline = shape.is_pipelined and bool(may_repeat)
        self.is_pipelined = wants_pipeline and self.can_pipeline(loop, min(resident, 4))

    def _plan_grid_stride_loop(self, loop: Dim) -> None:
        """Few programs keep the workspace small, and software pipelining keeps DRAM busy."""
        device = self.device
        step = min(max(4 * self.block, _STEP // 4), _STEP)
        while self.block < (
            step if estimate(loop.blocks) >= 4 * device.sm_count else _ONE_WARP_BLOCK
        ):
            loop.block *= 2
        fixed = (load for load in self.program.loads if load.axes.isdisjoint(loop.axes))
        self.hoists = (
            self.live_registers + sum(self.block_of(x.axes) for x in fixed) <= device.data_registers
        )
        resident = max(
            1, min(_STEP // self.block, 8, int(device.registers // (2 * self.live_registers)))
        )
        self.is_pipelined = self.can_pipeline(loop, resident)
        if not self.is_pipelined and 4 * resident * self.live_registers <= device.registers:
            resident *= 2
        others = estimate(sympy.prod(x.blocks for x in self.dims if x.role is Role.GRID))
        self.max_splits = max(1, resident * device.sm_count // max(others, 1))

    def can_pipeline(self, loop: Dim, resident: int) -> bool:
        """Whether to pipeline the loop, which takes room for two steps in shared memory.

        That is `num_stages=3`. Buffering one step is slower than buffering none.
        """
        step_bytes = sum(
            self.block_of(load.axes) * load.stored_as.itemsize
            for load in self.program.loads
            if not load.axes.isdisjoint(loop.axes) or not self.hoists
        )
        # For a short vector of results, Triton would repeat the step in that vector's layout.
        stores_vector = any(
            not axes.isdisjoint(loop.axes) and 1 < self.block_of(axes) <= self.block // 8
            for axes in self.program.stores.values()
        )
        return not stores_vector and 2 * resident * step_bytes <= 0.85 * self.device.shared_bytes
