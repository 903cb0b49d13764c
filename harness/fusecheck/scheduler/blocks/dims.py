"""The dimensions of a kernel's blocks, in the order in which its data lies in memory."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import pairwise

import sympy
from torch.utils._sympy.functions import CeilDiv, Min

from .ir import Indexed
from .program import BlockProgram, estimate


class Role(Enum):
    GRID = "each program takes one block"
    PERSISTENT = "each program holds all of it in one block"
    LOOPED = "each program goes through all of it, block by block"
    GRID_STRIDED = "a grid-stride loop, in which each program keeps partial sums"


@dataclass(eq=False)
class Dim:
    """One dimension of a block. It flattens one or more axes, the slowest first."""

    axes: tuple[sympy.Symbol, ...]
    size: sympy.Expr
    role: Role
    block: int

    @property
    def blocks(self) -> sympy.Expr:
        return self.size if self.block == 1 else CeilDiv(self.size, self.block)

    def position(self, sizes: Mapping[sympy.Symbol, sympy.Expr]) -> sympy.Expr:
        """The flat position along this dimension, in terms of its axes."""
        position = sympy.S.Zero
        for axis in self.axes:
            position = sympy.expand(position * sizes[axis] + axis)
        return position

    def runs(
        self, strides: Mapping[sympy.Symbol, sympy.Expr], sizes: Mapping[sympy.Symbol, sympy.Expr]
    ) -> list[tuple[sympy.Symbol, ...]]:
        """Its axes in groups, within each of which an index with these strides steps evenly."""
        runs = [[self.axes[0]]]
        for outer, inner in pairwise(self.axes):
            if sympy.expand(strides.get(outer, 0) - strides.get(inner, 0) * sizes[inner]) != 0:
                runs.append([])
            runs[-1].append(inner)
        return [*map(tuple, runs)]

    def grow(self) -> bool:
        if self.block >= estimate(self.size):
            return False
        self.block *= 2
        return True


def dims_for(program: BlockProgram) -> list[Dim]:
    """The dimensions of a program's blocks, each with the smallest block that it can have."""
    sizes = program.axes.sizes
    strides = [program.axes.strides(access.index) for access in program.large_accesses]
    used = frozenset().union(*program.shapes)

    def slowness(axis: sympy.Symbol) -> float:
        return next((stride_along(axis, each) for each in strides if axis in each), math.inf)

    def dim(axes: Iterable[sympy.Symbol], role: Role) -> Dim:
        axes = tuple(axes)
        size = sympy.prod(sizes[axis] for axis in axes)
        if role is Role.PERSISTENT and (limit := _limit(size)):
            return Dim(axes, size, role, 1 << (limit - 1).bit_length())
        return Dim(axes, size, Role.LOOPED if role is Role.PERSISTENT else role, 1)

    if program.interleaves:
        # Such a kernel writes its result in order, and gathers its inputs from L1.
        strides.insert(0, program.axes.strides(next(iter(program.stores)).index))
    order = sorted((axis for axis in sizes if axis in used), key=slowness, reverse=True)
    if program.interleaves:
        return [dim(order, Role.GRID)]
    whole = {x for x in order if x not in program.parallel or x == program.repeating_axis}
    grid = [x for x in order if x not in whole | program.grid_strided]
    contiguous = [axis for axis in grid if any(each.get(axis) == 1 for each in strides)]
    dims = [dim([axis], Role.GRID) for axis in contiguous]
    dims += [dim(run, Role.PERSISTENT) for run in _adjoining(program, order, whole)]
    if rows := [axis for axis in grid if axis not in contiguous]:
        dims.append(dim(rows, Role.GRID))
    if strided := [axis for axis in order if axis in program.grid_strided - whole]:
        dims.append(dim(strided, Role.GRID_STRIDED))
    if not dims:  # The program has only scalars.
        return [dim([program.axes.new(sympy.S.One, frozenset())], Role.GRID)]
    return sorted(dims, key=lambda dim: order.index(dim.axes[-1]))


def _adjoining(
    program: BlockProgram, order: list[sympy.Symbol], whole: set[sympy.Symbol]
) -> list[list[sympy.Symbol]]:
    """The `whole` axes, in groups that nothing tells apart, such as an image's height and width."""
    sizes = program.axes.sizes
    sets = [*program.shapes, *(value.reduced for value in program.values)]
    indices = {value.index for value in program.values if isinstance(value, Indexed)}

    def adjoin(outer: sympy.Symbol, inner: sympy.Symbol) -> bool:
        def steps_evenly(index: sympy.Expr) -> bool:
            stride = program.axes.strides(index).get(inner, 0)
            return not sympy.expand(index - stride * (outer * sizes[inner] + inner)).has(
                outer, inner
            )

        go_together = all((outer in axes) == (inner in axes) for axes in sets)
        return go_together and all(map(steps_evenly, indices))

    runs: list[list[sympy.Symbol]] = []
    for axis in filter(whole.__contains__, order):
        if runs and adjoin(runs[-1][-1], axis):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def stride_along(axis: sympy.Symbol, strides: Mapping[sympy.Symbol, sympy.Expr]) -> float:
    return abs(estimate(strides[axis])) if axis in strides else math.inf


def _limit(size: sympy.Expr) -> int:
    """A constant upper bound on `size`, or 0 if its form shows none."""
    terms = size.args if isinstance(size, Min) else [size]
    return min((int(term) for term in terms if term.is_Integer), default=0)
