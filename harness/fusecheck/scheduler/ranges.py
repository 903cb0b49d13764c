"""How large an index can get on the way to its value, and so how wide its integers must be."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import sympy
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import (
    FloorDiv,
    Identity,
    Max,
    Min,
    Mod,
    ModularIndexing,
    PythonMod,
)

from .compat.releases import add_size_guard, size_estimate

INT32_MAX, INT64_MAX = 2**31 - 1, 2**63 - 1
_NO_LARGER = (Identity, Min, Max, sympy.Min, sympy.Max, sympy.Abs)


class Unprovable(Exception):
    """The index has a function of which no bound is known."""


@dataclass(frozen=True)
class Range:
    """Bounds on absolute values, in terms of the graph's sizes."""

    value: sympy.Expr
    steps: frozenset[sympy.Expr] = frozenset()
    """Partial results that may be larger than the value: what is divided, say."""

    @property
    def bounds(self) -> frozenset[sympy.Expr]:
        return self.steps | {self.value}


def range_of(index: sympy.Expr, largest: Mapping[sympy.Symbol, sympy.Expr]) -> Range:
    """Bounds on `index`, where each variable lies between 0 and its entry in `largest`.

    Signs are ignored, so the bound on a sum holds for its partial sums in any order.
    """
    if index.is_Number:
        return Range(sympy.ceiling(abs(index)))
    if index.is_Symbol:
        return Range(largest.get(index, index if index.is_nonnegative else abs(index)))
    parts = [range_of(part, largest) for part in index.args if isinstance(part, sympy.Expr)]
    values = [part.value for part in parts]
    steps = frozenset().union(*(part.steps for part in parts))
    if index.is_Add or isinstance(index, _NO_LARGER):
        return Range(sympy.Add(*values), steps)
    if index.is_Mul:
        return Range(sympy.Mul(*values), steps)
    if index.is_Pow and index.exp.is_Integer and index.exp > 0:
        return Range(values[0] ** index.exp, steps)
    if isinstance(index, FloorDiv):
        by = index.args[1]
        is_size = by.is_positive and largest.keys().isdisjoint(by.free_symbols)
        return Range(FloorDiv(values[0], by) + 1 if is_size else values[0], steps.union(values))
    if isinstance(index, ModularIndexing | Mod | PythonMod | sympy.Mod):
        return Range(values[-1], steps.union(values))
    if largest.keys().isdisjoint(index.free_symbols) and isinstance(index, sympy.Expr):
        return Range(abs(index), steps.union(values))
    raise Unprovable(f"no bound is known for {index}")


def guards_for_int32(bounds: Iterable[sympy.Expr]) -> list[sympy.Expr] | None:
    """The dynamic bounds that need a guard to fit in 32 bits, or None if one needs 64."""
    sizevars, unsure = V.graph.sizevars, []
    for bound in sorted(map(sizevars.simplify, bounds), key=str):
        if bound.is_Number:
            if bound > INT32_MAX:
                return None
        elif not sizevars.statically_known_leq(bound, INT32_MAX):
            # A guard would also contradict a range that the user has declared.
            is_declared = sizevars.statically_known_leq(bound, INT64_MAX)
            if (
                free_unbacked_symbols(bound)
                or is_declared
                or size_estimate(sizevars, bound) > INT32_MAX
            ):
                return None
            unsure.append(bound)
    return unsure


def guard_int32(bounds: Iterable[sympy.Expr]) -> None:
    for bound in bounds:
        add_size_guard(V.graph.sizevars, bound, INT32_MAX)
