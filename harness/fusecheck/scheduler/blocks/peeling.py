"""Whole vectors and cache lines in long rows that do not begin on one, such as 50257 logits.

The loop covers the row's aligned interior. One small step then takes the elements at both ends.
"""

from dataclasses import dataclass

import sympy

from ...costs.device import LINE_BYTES
from .dims import Dim
from .ir import Access
from .program import BlockProgram


@dataclass(frozen=True)
class Peeling:
    line: int
    """The elements of a cache line, in the narrowest of the accesses."""
    row_start: sympy.Expr
    accesses: frozenset[Access]
    """The accesses whose rows begin as far from a cache line's start as `row_start` does."""


def peeling_for(program: BlockProgram, loop: Dim) -> Peeling | None:
    """How to peel the rows, or None if they need no peeling or their accesses align differently."""
    place, large = loop.position(program.axes.sizes), program.large_accesses
    line = LINE_BYTES // min(access.stored_as.itemsize for access in large)
    starts = [sympy.expand(access.index - place) for access in large]
    if any(access.lookups for access in large) or not loop.size.is_Integer:
        return None
    factors = [_factors(start) for start in starts]
    if not all(each is not None and each.keys().isdisjoint(loop.axes) for each in factors):
        return None
    offsets = [{key: x % line for key, x in (each or {}).items() if x % line} for each in factors]
    if any(offset != offsets[0] for offset in offsets) or loop.size < 2 * line:
        return None
    is_needed = offsets[0] or loop.size % line
    return Peeling(line, starts[0], frozenset(large)) if is_needed else None


def _factors(index: sympy.Expr) -> dict[sympy.Expr, int] | None:
    """An index's coefficients and constant, or None unless it is linear and nonnegative."""
    factors = dict(index.as_coefficients_dict())
    is_linear = all(term == 1 or (term.is_Symbol and term.is_nonnegative) for term in factors)
    is_plain = all(factor.is_Integer and factor >= 0 for factor in factors.values())
    return factors if is_linear and is_plain else None
