"""Cutting a node's loops to fit a kernel's, by exact division of polynomials."""

from collections.abc import Callable, Iterable, Sequence

import sympy
from torch._inductor.codegen.simd import CantSplit
from torch._inductor.virtualized import V

from ...failures import fired

IndexBuilder = Callable[[Sequence[sympy.Expr]], sympy.Expr]
Split = tuple[list[list[sympy.Expr]], list[list[IndexBuilder]]]


def split_ranges(
    stock: Callable[..., Split],
    groups: Iterable[sympy.Expr],
    lengths: Sequence[Sequence[sympy.Expr]],
) -> Split:
    """Wraps `SIMDKernel._split_iteration_ranges`, and goes on where that gives up."""
    groups = list(groups)
    try:
        return stock(groups, lengths)
    # Stock's final check raises the last two errors when its divisions have not cancelled.
    except (CantSplit, AssertionError, TypeError):
        if (split := _split_exactly(groups, lengths)) is None:
            raise
        fired("symbolic_rows")
        fired("equal_sizes")
        return split


def _split_exactly(
    groups: Sequence[sympy.Expr], lengths: Sequence[Sequence[sympy.Expr]]
) -> Split | None:
    """Cut a node's loops (`lengths`) into pieces that fill the kernel's dimensions (`groups`).

    Returns each dimension's pieces, and for each loop a way to rebuild its index from theirs.
    """
    simplify = V.graph.sizevars.simplify
    room = [simplify(group) for group in groups]
    pieces: list[list[sympy.Expr]] = [[] for _ in groups]
    builders: list[list[IndexBuilder]] = []
    for loops in lengths:
        builders.append([])
        for loop in loops:
            first_piece, cuts, left = sum(map(len, pieces)), [], simplify(loop)
            while left != 1:
                at = next((i for i, space in enumerate(room) if space != 1), None)
                if at is None:
                    return None
                if (spare := _exact_quotient(room[at], left)) is not None:
                    cut, left, room[at] = left, sympy.S.One, spare
                elif (rest := _exact_quotient(left, room[at])) is not None:
                    cut, left, room[at] = room[at], rest, sympy.S.One
                else:
                    return None
                pieces[at].append(cut)
                cuts.append(cut)
            if len(cuts) > 2:
                # Stock refuses more than two cuts at any sizes, and its tiling counts on that.
                return None
            builders[-1].append(_row_major_index(first_piece, cuts))
    return (pieces, builders) if all(space == 1 for space in room) else None


def _row_major_index(first_piece: int, cuts: Sequence[sympy.Expr]) -> IndexBuilder:
    def build(variables: Sequence[sympy.Expr]) -> sympy.Expr:
        index = sympy.S.Zero
        for offset, cut in enumerate(cuts):
            index = index * cut + variables[first_piece + offset]
        return index

    return build


def _exact_quotient(whole: sympy.Expr, part: sympy.Expr) -> sympy.Expr | None:
    """`q` with `whole == q * part` identically, taking `a // b` and the like as unknowns."""
    if part == 0 or whole == 0:
        return None
    unknowns: dict[sympy.Expr, sympy.Dummy] = {}

    def polynomial(expr: sympy.Expr) -> sympy.Expr:
        if expr.is_Integer:
            return expr
        if expr.is_Add or expr.is_Mul or (expr.is_Pow and expr.exp.is_Integer and expr.exp > 0):
            return expr.func(*map(polynomial, expr.args))
        return unknowns.setdefault(expr, sympy.Dummy())

    quotient, denominator = sympy.fraction(
        sympy.together(sympy.cancel(polynomial(whole) / polynomial(part)))
    )
    if denominator != 1:
        return None
    return sympy.expand(quotient.xreplace({name: expr for expr, name in unknowns.items()}))
