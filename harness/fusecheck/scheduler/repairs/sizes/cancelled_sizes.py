"""A view of gathered rows gets a size such as `64*(n//4) // n`, which keeps its users apart.

Defect: after an all-gather of `n // 4` rows, `view(n, -1, 128)` gets a head count that depends on
`n`. The rotation that uses it and the quantisation after it then seem to loop over different
elements, and stay two kernels, as in vLLM under sequence parallelism.

Cause: `n % 4 == 0` is among the guards, but no simplification uses it to turn `4*(n//4)` into `n`.

Fix: cancel a size such as `64*(n//4) // n`, which is 16 once `n` is known to be a multiple of 4.

Safe because: a quotient is replaced only by the constant that it equals wherever the guards that
the graph already has hold. No guard is added. Other sizes keep their spelling, so that a shard's
`8192*(n//4)` still splits into `n//4` rows.
"""

import functools
from typing import Any

import sympy
from torch._inductor.virtualized import V
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import FloorDiv

from ...failures import fired

_Sizes = list[sympy.Expr]


def cancel_in_fake_size(size: sympy.Expr, node: SymNode) -> sympy.Expr:
    """Cancel in `SymNode.expr`, through which every symbolic size and stride is read."""
    return _cancelled(node.shape_env, size)


def cancel_in_view(sizes: tuple[_Sizes, _Sizes]) -> tuple[_Sizes, _Sizes]:
    """Cancel in a view's sizes too, since lowering infers its -1 anew."""
    old, new = sizes
    return old, [_cancelled(V.graph.sizevars.shape_env, size) for size in new]


def _cancelled(shape_env: ShapeEnv, size: sympy.Expr) -> Any:
    if not isinstance(size, sympy.Basic) or size.is_Atom:
        return size
    constants = {
        quotient: value
        for quotient, value, divisions in _constants_if_exact(size)
        if all(_is_exact(shape_env, division) for division in divisions)
    }
    if not constants:
        return size
    fired(__name__)
    return size.xreplace(constants)


@functools.lru_cache(maxsize=4096)
def _constants_if_exact(size: sympy.Basic) -> list[tuple[FloorDiv, sympy.Integer, set[FloorDiv]]]:
    """Quotients by a symbolic size, with their values if the divisions in them leave no rest."""
    found = []
    for quotient in size.atoms(FloorDiv):
        divisions = {x for x in quotient.atoms(FloorDiv) if x.args[1].is_Integer}
        if divisions and quotient.args[1].free_symbols:
            fractions = {x: x.args[0] / x.args[1] for x in divisions}
            whole, parts = (_with_fractions(x, fractions) for x in quotient.args)
            if (ratio := sympy.cancel(whole / parts)).is_Integer:
                found.append((quotient, ratio, divisions))
    return found


def _with_fractions(size: sympy.Expr, fractions: dict[FloorDiv, sympy.Expr]) -> sympy.Expr:
    """Substitute `fractions` in sums and products only: torch's other functions assume integers."""
    if size.is_Add or size.is_Mul:
        return size.func(*(_with_fractions(part, fractions) for part in size.args))
    return fractions.get(size, size)


def _is_exact(shape_env: ShapeEnv, division: FloorDiv) -> bool:
    whole, parts = division.args
    spellings = (sympy.Eq(whole, parts * division), sympy.Eq(parts * division, whole))
    return any(remainder.args == division.args for remainder in shape_env.divisible) or any(
        shape_env.axioms.get(spelling) is sympy.true for spelling in spellings
    )
