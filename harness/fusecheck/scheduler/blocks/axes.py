"""Cutting the loops of several nests into axes that they can share.

Each loop ends up as a mixed-radix number whose digits are distinct axes, so a nest visits each of
its points once whatever is cut or joined. A poor match costs a fusion, never a wrong result.
"""

import itertools
from collections.abc import Hashable

import sympy
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from .ir import symbol
from .multiples import Multiples


class Axes:
    def __init__(self, multiples: Multiples) -> None:
        self._multiples = multiples
        self.sizes: dict[sympy.Symbol, sympy.Expr] = {}
        self._owners: dict[sympy.Symbol, frozenset[Hashable]] = {}
        self._replaced: dict[sympy.Symbol, sympy.Expr] = {}
        self._numbers = itertools.count()
        self._resolved: dict[sympy.Expr, sympy.Expr] = {}
        self._strides: dict[sympy.Expr, dict[sympy.Symbol, sympy.Expr]] = {}

    def new(self, size: sympy.Expr, owners: frozenset[Hashable]) -> sympy.Symbol:
        axis = symbol(f"a{next(self._numbers)}")
        self.sizes[axis], self._owners[axis] = self._multiples.spell(size), owners
        return axis

    def resolve(self, index: sympy.Expr) -> sympy.Expr:
        """`index` in terms of the axes as they are now."""
        known = self._resolved.get(index)
        if known is None or not self._replaced.keys().isdisjoint(known.free_symbols):
            known = self._resolved[index] = self._resolve(index if known is None else known)
        return known

    def _resolve(self, index: sympy.Expr) -> sympy.Expr:
        while not self._replaced.keys().isdisjoint(index.free_symbols):
            index = index.xreplace(self._replaced)
        index = sympy.expand(self._multiples.spell(index))
        if self._divisions(index):
            index = index.replace(lambda x: isinstance(x, FloorDiv | ModularIndexing), self._digits)
            ranges = {axis: self.sizes[axis] for axis in self.among(index)}
            index = sympy.expand(V.graph.sizevars.simplify_with_ranges(index, ranges))
        return index

    def among(self, index: sympy.Expr) -> list[sympy.Symbol]:
        symbols = index.free_symbols
        return [axis for axis in self.sizes if axis in symbols]

    def strides(self, index: sympy.Expr) -> dict[sympy.Symbol, sympy.Expr]:
        """The coefficient of each axis in which a resolved index is linear."""
        if index in self._strides:
            return self._strides[index]
        strides = self._strides[index] = {}
        for term in sympy.Add.make_args(index):
            axes = self.among(term)
            if len(axes) == 1 and not (stride := term / axes[0]).has(axes[0]):
                strides[axes[0]] = strides.get(axes[0], 0) + stride
        return strides

    def straighten(self, index: sympy.Expr) -> None:
        """Cut axes until `index` divides by nothing, if that is possible."""
        while any(map(self._cut_for, self._divisions(self.resolve(index)))):
            pass

    def align(self, left: sympy.Expr, right: sympy.Expr) -> None:
        """Cut and join axes until two indices into one buffer take the same steps."""
        while self._align_once(self.strides(self.resolve(left)), self.strides(self.resolve(right))):
            pass

    def join_with_any(self, axis: sympy.Symbol) -> None:
        """Join `axis` with an axis of the same size from another nest, if there is one."""
        for other, size in self.sizes.items() if axis in self.sizes else ():
            if size == self.sizes[axis] and self._owners[other].isdisjoint(self._owners[axis]):
                self._join(other, axis)
                return

    def _join(self, kept: sympy.Symbol, gone: sympy.Symbol) -> None:
        self._replaced[gone] = kept
        self._owners[kept] |= self._owners[gone]
        del self.sizes[gone]

    def _divisions(self, index: sympy.Expr) -> list[sympy.Expr]:
        return sorted((x for x in index.atoms(FloorDiv, ModularIndexing) if self.among(x)), key=str)

    def _digits(self, division: sympy.Expr) -> sympy.Expr:
        """Rewrite a quotient or remainder as the axes that it selects, if it cuts between axes."""
        base, divisor, *modulus = division.args
        parts = self._divide(base, divisor)
        if parts and modulus:
            parts = self._divide(parts[0], modulus[0])
        return parts[len(modulus)] if parts else division

    def _divide(self, base: sympy.Expr, by: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr] | None:
        """The quotient and the remainder, if no term carries from one into the other."""
        base = sympy.expand(base)
        strides = self.strides(base)
        low = sympy.expand(base - sum(stride * axis for axis, stride in strides.items()))
        if not low.is_Integer or not by.is_nonnegative:
            return None
        high, low = (low // by, low % by) if by.is_Integer else (sympy.S.Zero, low)
        largest = low
        for axis, stride in strides.items():
            if (steps := _quotient(stride, by)) is not None:
                high += steps * axis
            elif stride.is_positive and low.is_nonnegative:
                low, largest = low + stride * axis, largest + stride * (self.sizes[axis] - 1)
            else:
                return None
        fits = low.is_nonnegative and sympy.expand(by - largest).is_positive
        return (high, low) if fits else None

    def _cut_for(self, division: sympy.Expr) -> bool:
        base, divisor, *modulus = division.args
        edges = [divisor, *(divisor * x for x in modulus)]
        strides = self.strides(sympy.expand(base))
        return any(
            self._cut(axis, _quotient(edge, stride))
            for edge in edges
            for axis, stride in strides.items()
        )

    def _align_once(
        self, left: dict[sympy.Symbol, sympy.Expr], right: dict[sympy.Symbol, sympy.Expr]
    ) -> bool:
        for (a, a_stride), (b, b_stride) in itertools.product(left.items(), right.items()):
            if self._owners[a] & self._owners[b]:
                continue
            if a_stride != b_stride:
                cuts = (a, _quotient(b_stride, a_stride)), (b, _quotient(a_stride, b_stride))
            elif _quotient(self.sizes[a], self.sizes[b]) != 1:
                cuts = (a, self.sizes[b]), (b, self.sizes[a])
            else:
                self._join(a, b)
                return True
            if any(self._cut(*cut) for cut in cuts):
                return True
        return False

    def _cut(self, axis: sympy.Symbol, inner: sympy.Expr | None) -> bool:
        """Replace `axis` with two, of which the faster has the size `inner`."""
        if (
            inner is None
            or inner == 1
            or (outer := _quotient(self.sizes[axis], inner)) in (None, 1)
        ):
            return False
        owners = self._owners[axis]
        del self.sizes[axis]
        self._replaced[axis] = self.new(outer, owners) * inner + self.new(inner, owners)
        return True


def _quotient(whole: sympy.Expr, part: sympy.Expr) -> sympy.Expr | None:
    """`whole / part`, or None unless its form shows that it is a positive whole number."""
    if whole == part:
        return sympy.S.One
    if whole.is_Integer and part.is_Integer:
        return whole // part if part and whole % part == 0 and whole * part >= 0 else None
    quotient = whole / part
    if whole.is_Add or part.is_Add:
        quotient = sympy.cancel(quotient)
    if sympy.fraction(sympy.together(quotient))[1] != 1 or quotient.could_extract_minus_sign():
        return None
    return quotient
