"""The blocks of a kernel that multiplies few tokens by weights.

Each program takes some columns of the result, and streams their weights once.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import sympy
from torch._inductor.virtualized import V

from ....costs.device import VECTOR_BYTES, WARP, Device
from .. import ir
from ..dims import Dim, Role, stride_along
from ..dtypes import Unsupported
from ..program import BlockProgram, estimate
from ..tiling import Tiling

_STATISTICS_STEP = 8192
"""The elements of a step in a pass that only reduces the tokens, as a norm's first does."""


@dataclass(frozen=True)
class Blocks:
    """One choice of block sizes. With one token, the kernel does not use tensor cores."""

    tokens: int
    columns: int
    inner: int
    warps: int
    stages: int
    splits: int = 1
    """The programs that share the inner size of one block of columns."""

    @property
    def weights_first(self) -> bool:
        """Hopper's fastest instruction needs 64 rows on the left, which only the weights have."""
        return self.columns >= 64


class Form:
    """Which of a program's axes are its tokens, columns and inner size. Raises Unsupported."""

    def __init__(self, program: BlockProgram) -> None:
        self.program, first = program, program.dots[0]
        self.inner = first.reduced
        self.tokens, self.columns = first.operand.axes - self.inner, first.weight.axes - self.inner
        if not self.columns or self.tokens & self.columns:
            raise Unsupported("a matmul whose sides share an axis")
        if obstacle := next(self._obstacles(), None):
            raise Unsupported(obstacle)

    @cached_property
    def passes(self) -> list[list[ir.Value]]:
        return self.program.passes(self.inner)

    @cached_property
    def in_last_pass(self) -> list[ir.Value]:
        return [*self.program.computed_in_passes(self.inner)][-1]

    @cached_property
    def weights(self) -> list[ir.Load]:
        return [x for x in self.program.loads if x.axes >= self.columns | self.inner]

    def _obstacles(self) -> Iterator[str]:
        program, tokens, columns, inner = self.program, self.tokens, self.columns, self.inner
        before, after, weight = tokens | inner, tokens | columns, columns | inner
        for value in program.values:
            if not any(value.axes <= side for side in (before, after, weight)):
                yield "a value that lies on no side of the matmul"
            if isinstance(value, ir.Dot):
                if (value.operand.axes, value.weight.axes, value.reduced) != (
                    before,
                    weight,
                    inner,
                ):
                    yield "matmuls of several shapes"
                if value not in self.passes[-1]:
                    yield "a reduction that outlasts the matmul"
            elif value.reduced and (value.reduced != inner or not value.axes <= tokens):
                yield "a reduction along another axis than the inner size"
        for store, axes in program.stores.items():
            if axes != after and (store in program.mutations or axes not in (before, tokens)):
                yield "a store that programs cannot share out"
        if not self.weights or not all(map(self._is_in_vectors, self.weights)):
            yield "a weight that cannot be loaded in vectors"

    def _is_in_vectors(self, load: ir.Load) -> bool:
        axes = self.program.axes
        strides = axes.strides(load.index)
        start = sympy.expand(load.index - sum(step * axis for axis, step in strides.items()))
        lengths = [
            start,
            *(axes.sizes[axis] if step == 1 else step for axis, step in strides.items()),
        ]
        vector = VECTOR_BYTES // load.stored_as.itemsize
        is_aligned = all(x.is_Integer and x % vector == 0 for x in lengths)
        return is_aligned and 1 in strides.values() and load.buffer not in V.graph.unaligned_buffers

    def in_order(self, axes: frozenset[sympy.Symbol]) -> tuple[sympy.Symbol, ...]:
        """`axes` from slowest to fastest, by their strides in the weight or else in the result."""
        first = (*self.weights, *(x for x in self.program.stores if x.axes >= self.tokens))
        strides = [self.program.axes.strides(access.index) for access in first]

        def slowness(axis: sympy.Symbol) -> float:
            return next((stride_along(axis, each) for each in strides if axis in each), math.inf)

        ordered = (axis for axis in self.program.axes.sizes if axis in axes)
        return tuple(sorted(ordered, key=slowness, reverse=True))


class MatmulTiling(Tiling):
    """A tiling with 2-D blocks, since no value spans tokens, columns and the inner size at once."""

    is_long_row = evicts_first = False

    def __init__(self, form: Form, device: Device, blocks: Blocks) -> None:
        self.program, self.device, self.form, self.blocks = form.program, device, form, blocks
        axes = form.program.axes

        def dim(among: frozenset[sympy.Symbol], role: Role, block: int) -> Dim:
            own = form.in_order(among) or (axes.new(sympy.S.One, frozenset()),)
            return Dim(own, sympy.prod(axes.sizes[axis] for axis in own), role, block)

        self.tokens = dim(form.tokens, Role.GRID, blocks.tokens)
        self.columns = dim(form.columns, Role.GRID, blocks.columns)
        role = Role.GRID_STRIDED if form.program.grid_strided else Role.LOOPED
        self.loop: Dim = dim(form.inner, role, blocks.inner)
        self.dims = [self.tokens, self.columns, self.loop]
        self.max_splits, self.shared_warps = blocks.splits, blocks.warps
        self.is_pipelined = blocks.stages > 1

    @property
    def places(self) -> dict[Dim, int]:
        return {self.tokens: 0, self.columns: 0, self.loop: 1}

    @property
    def block(self) -> int:
        return max(self.blocks.tokens, self.blocks.columns) * self.blocks.inner

    @property
    def statistics_block(self) -> int:
        whole = 1 << (estimate(self.loop.size) - 1).bit_length()
        return min(whole, _STATISTICS_STEP // self.blocks.tokens, 8 * WARP * self.warps * 2)

    @property
    def step_bytes(self) -> int:
        """What a program loads in one step of its matmuls."""
        loads = (x for x in self.form.in_last_pass if isinstance(x, ir.Load))
        return sum(self.block_of(x.axes) * x.stored_as.itemsize for x in loads)

    @property
    def live_registers(self) -> float:
        blocks, dots = self.blocks, self.program.dots
        if blocks.tokens == 1:
            return 2 * len(dots) * self.block
        factors = {x for dot in dots for x in (dot.operand, dot.weight)}
        computed = sum(2 * self.block_of(x.axes) for x in factors if not isinstance(x, ir.Load))
        return len(dots) * blocks.tokens * blocks.columns + computed

    @property
    def exchange_bytes(self) -> int:
        """The shared memory: a buffer for each pipeline stage, and one for each computed factor."""
        return self.is_pipelined * self.blocks.stages * self.step_bytes + 2 * math.ceil(
            self.live_registers
        )

    @property
    def is_within_budget(self) -> bool:
        fits_threads = self.live_registers <= 160 * WARP * self.warps
        return fits_threads and self.exchange_bytes <= 0.95 * self.device.shared_bytes
