"""Fuse a reduction with its pointwise consumer whatever expression counts the rows.

Defect: over `n = tokens // 4` rows, a norm and the quantisation after it become two kernels
(torch 2.8, 2.9). If `tokens` is unbacked they become three (from 2.9) or fail to compile (2.8).

Causes: to fuse, Inductor must split the consumer's flat loop of `8192 * n` into `n` rows of 8192.
It asks whether `8192 * n > n`, which is false for `n = 0`, and divides with a floor division that
does not cancel `n // n`. It also scores memory of unbacked size as 0 bytes, so that nodes seem to
share no data. 2.8 demands to know whether an unbacked `n` is 1, and so a broadcast.

Safe because: the split is tried only where stock gives up, and only accepted if the sizes multiply
out as an identity of polynomials, which holds for every value, 0 included. The score ranks
candidates and has no part in deciding what is legal. We answer "not 1" only to size-oblivious
questions, whose askers must be right for sizes 0 and 1 under that answer; torch gives it for `u`
and we extend it to `u // 4`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
from torch._inductor.codegen.simd import CantSplit, SIMDKernel
from torch._inductor.dependencies import MemoryDep
from torch._inductor.scheduler import Scheduler
from torch._inductor.sizevars import SizeVarAllocator
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from ..patches import Patches
from ..releases import size_estimate

IndexBuilder = Callable[[Sequence[sympy.Expr]], sympy.Expr]
Split = tuple[list[list[sympy.Expr]], list[list[IndexBuilder]]]


def install(patches: Patches) -> None:
    patches.wrap(SIMDKernel, "_split_iteration_ranges", _split)
    patches.wrap(Scheduler, "dep_size_hint", _shared_size)
    if not hasattr(SizeVarAllocator, "is_size_one_or_false"):
        patches.wrap(ShapeEnv, "evaluate_expr", _not_known_to_be_one)


def _not_known_to_be_one(
    stock: Callable[..., Any], shape_env: Any, question: Any, *args: Any, **kwargs: Any
) -> Any:
    try:
        return stock(shape_env, question, *args, **kwargs)
    except GuardOnDataDependentSymNode:
        oblivious = kwargs.get("size_oblivious", args[2:3] == (True,))
        if oblivious and isinstance(question, sympy.Eq | sympy.Ne) and question.rhs == 1:
            return sympy.true if isinstance(question, sympy.Ne) else sympy.false
        raise


def _shared_size(
    stock: Callable[..., int], scheduler: Any, dep: Any, *args: Any, **kwargs: Any
) -> int:
    size = stock(scheduler, dep, *args, **kwargs)
    if size or not isinstance(dep, MemoryDep) or not dep.has_unbacked_symbols():
        return size
    in_bytes = args[0] if args else kwargs.get("count_bytes", True)
    width = V.graph.get_dtype(dep.name).itemsize if in_bytes else 1
    return size_estimate(V.graph.sizevars, dep.get_numel()) * width


def _split(
    stock: Callable[..., Split],
    groups: Iterable[sympy.Expr],
    lengths: Sequence[Sequence[sympy.Expr]],
) -> Split:
    groups = list(groups)
    try:
        return stock(groups, lengths)
    # Stock's closing check fails with the last two when its divisions have not cancelled.
    except (CantSplit, AssertionError, TypeError):
        if (split := _split_exactly(groups, lengths)) is None:
            raise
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
