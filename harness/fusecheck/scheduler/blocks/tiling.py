"""How a program's axes are shared out among thread blocks, and how many threads each gets.

Everything follows from sizes and the device's description, so that a plan can be reproduced.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import CeilDiv, Min

from .program import Program, dtype_of, estimate
from .values import Unsupported, Value

K = dict(least=1024, per_thread=32, share=0.8, run=128, loop_block=8192, loop_per=32, evict=None, cross=64, stages=3,small=8, swept_least=None)


@dataclass(frozen=True)
class Device:
    processors: int
    registers: int
    """Of one processor."""
    cache_bytes: int
    shared_bytes: int
    """The shared memory that one thread block may use."""

    @classmethod
    def of(cls, device: torch.device) -> "Device":
        found: Any = torch.cuda.get_device_properties(device)
        shared = getattr(found, "shared_memory_per_block_optin", 48 * 1024)
        return cls(
            found.multi_processor_count, found.regs_per_multiprocessor, found.L2_cache_size, shared
        )


class Role(Enum):
    SHARED = "each program takes one block"
    HELD = "each program holds all of it in one block"
    LOOPED = "each program goes through all of it, block by block"
    SWEPT = "the programs take blocks in turn, and each keeps partial sums over its own"


@dataclass(eq=False)
class Dim:
    """One dimension of the kernel's blocks: some axes, slowest first, counted as one."""

    axes: tuple[sympy.Symbol, ...]
    size: sympy.Expr
    role: Role
    block: int = 1

    @property
    def blocks(self) -> sympy.Expr:
        return self.size if self.block == 1 else CeilDiv(self.size, self.block)


def power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


class Tiling:
    def __init__(self, program: Program, device: Device) -> None:
        self.program, self.device = program, device
        self.dims = self._dims()
        self.loop = next((dim for dim in self.dims if dim.role is Role.SWEPT), None)
        self.most_slots = 1
        self._widen_contiguous_dims()
        if self.words > K["share"] * device.registers or any(not dim.block for dim in self.dims):
            self._loop_over_slowest()
        self._widen_rows()
        self.stages, self.hoists = 1, True
        if self.loop:
            self._plan_loop(self.loop)
        self.warps = self._warps()

    def dims_of(self, axes: Collection[sympy.Symbol]) -> list[Dim]:
        return [dim for dim in self.dims if any(axis in axes for axis in dim.axes)]

    def block_of(self, axes: Collection[sympy.Symbol]) -> int:
        return math.prod(dim.block for dim in self.dims_of(axes))

    @property
    def block(self) -> int:
        """The elements of the largest value."""
        return max(map(self.block_of, self._shapes))

    @property
    def slots(self) -> sympy.Expr:
        """The number of programs that sweep the same columns."""
        if self.loop is None or self.loop.role is not Role.SWEPT:
            return sympy.S.One
        return Min(self.most_slots, self.loop.blocks)

    @property
    def programs(self) -> sympy.Expr:
        return self.slots * sympy.prod(x.blocks for x in self.dims if x.role is Role.SHARED)

    @property
    def words(self) -> float:
        """The registers that a thread block needs for its data, at the worst moment."""
        return max(
            sum(self.block_of(axes) * width for axes, width in held) for held in self._held_at_once
        )

    def run_of(self, access: Value) -> int:
        """The bytes in a row that a block of this load or store touches."""
        run, strides = 1, self.program.axes.strides(access.index)
        for dim in sorted(self.dims_of(strides), key=lambda x: _stride(strides, x.axes[-1])):
            if _stride(strides, dim.axes[-1]) == run:
                run *= min(dim.block, estimate(dim.size))
        return run * dtype_of(access.buffer).itemsize

    @cached_property
    def large_accesses(self) -> list[Value]:
        """The loads and stores that make up nearly all of the traffic, largest first."""
        program = self.program
        accesses = [x for x in (*program.loads, *program.stores)]
        elements = {access: program.elements(access.axes) for access in accesses}
        most = max(elements.values())
        return sorted((x for x in accesses if elements[x] * 4 > most), key=lambda x: -elements[x])

    @cached_property
    def _shapes(self) -> set[frozenset[sympy.Symbol]]:
        values = self.program.values
        operands = (x.axes | x.reduced for x in values)
        return {*operands, *self.program.stores.values()}

    def _dims(self) -> list[Dim]:
        program = self.program
        strides = [program.axes.strides(access.index) for access in self.large_accesses]
        used = {axis for axes in self._shapes for axis in axes}

        def slowness(axis: sympy.Symbol) -> float:
            return next((_stride(x, axis) for x in strides if axis in x), math.inf)

        def dim(axes: Iterable[sympy.Symbol], role: Role) -> Dim:
            axes = tuple(axes)
            size = sympy.prod(program.axes.sizes[axis] for axis in axes)
            return Dim(axes, size, role, power_of_two(_limit(size)) if role is Role.HELD else 1)

        order = sorted((x for x in program.axes.sizes if x in used), key=slowness, reverse=True)
        shared = [x for x in order if x in program.parallel - program.swept]
        contiguous = [x for x in shared if any(each.get(x) == 1 for each in strides)]
        dims = [dim([x], Role.SHARED) for x in contiguous]
        dims += [dim([x], Role.HELD) for x in order if x not in program.parallel]
        for found in dims:
            if found.role is Role.HELD and not _limit(found.size):
                found.block = 0
        if rows := [x for x in shared if x not in contiguous]:
            dims.append(dim(rows, Role.SHARED))
        if program.swept:
            dims.append(dim((x for x in order if x in program.swept), Role.SWEPT))
        if not dims:
            raise Unsupported("nothing but scalars")
        return sorted(dims, key=lambda dim: order.index(dim.axes[-1]))

    @cached_property
    def _held_at_once(self) -> list[list[tuple[frozenset[sympy.Symbol], float]]]:
        """The axes and words per element of what is alive at the start, and at each reduction."""
        program = self.program
        order = [*program.loads, *(x for x in program.values if x.op != "load")]
        last_use = {x: at for at, value in enumerate(order) for x in value.inputs}
        first_use = {x: at for at, value in reversed([*enumerate(order)]) for x in value.inputs}
        sums = [x for x in order if x.reduced & program.swept]

        def width(value: Value, now: int) -> float:
            is_packed = value.op == "load" and first_use.get(value, 0) > now
            return dtype_of(value.buffer).itemsize / 4 if is_packed else 1

        moments = [at for at, x in enumerate(order) if x.reduced and x not in sums]
        return [
            [
                (x.axes, width(x, now))
                for x in order[: now + 1]
                if last_use.get(x, 0) > now and x not in sums
            ]
            + [(x.axes | x.reduced, 1) for x in sums]
            for now in (len(program.loads) - 1, *moments)
        ]

    def _grow(self, dim: Dim) -> bool:
        if dim.block >= estimate(dim.size):
            return False
        dim.block *= 2
        return True

    def _widen_contiguous_dims(self) -> None:
        """Memory is read in sectors of 32 bytes, and at its best in lines of 128."""
        for wanted in (32, K["run"]):
            for access in self.large_accesses:
                strides = self.program.axes.strides(access.index)
                for dim in self.dims:
                    if dim.role is Role.SHARED and strides.get(dim.axes[-1]) == 1:
                        while (
                            self.run_of(access) < wanted
                            and (wanted == 32 or self._has_room())
                            and self._grow(dim)
                        ):
                            pass

    def _has_room(self) -> bool:
        """Whether a larger block would leave work for every processor, and fit several on each."""
        enough = estimate(self.programs) >= 4 * self.device.processors
        return enough and 8 * self.words <= self.device.registers

    def _loop_over_slowest(self) -> None:
        """What does not fit in registers is read again, from the cache, for each pass."""
        held = [dim for dim in self.dims if dim.role is Role.HELD]
        unbounded = [dim for dim in held if not dim.block]
        if self.loop or len(unbounded) > 1:
            raise Unsupported("a row does not fit in registers")
        for dim in unbounded or held:
            whole, dim.block = dim.block, 1
            if self.words + self.block <= K["share"] * self.device.registers:
                self.loop, dim.role = dim, Role.LOOPED
                while self.block < K["loop_block"] and self._grow(dim):
                    pass
                return
            dim.block = whole
        raise Unsupported("not even one step of a loop fits in registers")

    def _widen_rows(self) -> None:
        """Short rows go several to a block, so that each thread has whole vectors to load."""
        if self.program.swept and self.loop:
            least = K["swept_least"] or (8192 if self.block >= 2048 else 4096)
            plenty = 4 * self.device.processors
            while self.block < (least if estimate(self.loop.blocks) >= plenty else 256):
                self.loop.block *= 2
            return
        for dim in reversed([dim for dim in self.dims if dim.role is Role.SHARED]):
            while (
                self.block < K["least"]
                and (self.block < 256 or self._has_room())
                and self._grow(dim)
            ):
                pass

    def _plan_loop(self, loop: Dim) -> None:
        """Few programs keep the table small, and loading ahead keeps the memory busy."""
        device, program = self.device, self.program
        fixed = [load for load in program.loads if load.axes.isdisjoint(loop.axes)]
        hoisted = sum(self.block_of(load.axes) for load in fixed)
        self.hoists = not program.swept or self.words + hoisted <= K["share"] * device.registers
        resident = max(1, min(8192 // self.block, 8, int(device.registers // (2 * self.words))))
        others = estimate(sympy.prod(x.blocks for x in self.dims if x.role is Role.SHARED))
        self.most_slots = max(1, resident * device.processors // max(others, 1))
        step_bytes = sum(
            self.block_of(load.axes) * dtype_of(load.buffer).itemsize
            for load in program.loads
            if load not in fixed or not self.hoists
        )
        # Loading only one step ahead is slower than not loading ahead.
        if 2 * resident * step_bytes <= 0.85 * device.shared_bytes:
            self.stages = K["stages"]

    def _warps(self) -> int:
        across_rows = sum(dim.role is Role.HELD for dim in self.dims) and any(
            self.dims.index(dim) < len(self.dims) - 1 and len(self.dims_of(x.reduced)) < 3 and self.dims[self.dims.index(dim)+1].role is Role.SHARED
            for x in self.program.values for dim in self.dims_of(x.reduced))
        per_thread = K["per_thread"]
        if self.loop:
            return max(1, min(self.block // (32 * K["loop_per"]), 16))
        if any(x.buffer.startswith("<") for x in self.program.loads):
            per_thread = 32
        elif estimate(self.programs) < 2 * self.device.processors or self.block <= 1024:
            per_thread = K["small"]
        elif across_rows:
            per_thread = K["cross"]
        return max(1, min(self.block // (32 * per_thread), 32))

    @property
    def streams(self) -> bool:
        """Whether inputs should leave the cache first, which helps while the outputs can stay."""
        moved = sum(self.program.elements(x.axes) * dtype_of(x.buffer).itemsize for x in self.large_accesses)
        if K["evict"] is not None:
            return K["evict"]
        return self.loop is None and moved <= 2 * self.device.cache_bytes


def _stride(strides: dict[sympy.Symbol, sympy.Expr], axis: sympy.Symbol) -> float:
    return abs(estimate(strides[axis])) if axis in strides else math.inf


def _limit(size: sympy.Expr) -> int:
    """The largest that a size can be, or 0 if that is not plain."""
    terms = size.args if isinstance(size, Min) else [size]
    return min((int(term) for term in terms if term.is_Integer), default=0)
