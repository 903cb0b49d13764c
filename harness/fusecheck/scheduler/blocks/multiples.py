"""Dynamic sizes that the graph's guards have made multiples of a number.

Viewing `n` rows as `n // 32` groups leaves a guard that none are left over, but Inductor goes on
treating `n` and `32 * (n // 32)` as unrelated. No guard is added here.
"""

from collections.abc import Iterable

import sympy
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv

Multiple = tuple[sympy.Expr, sympy.Integer]
"""A size, and how many times a quotient goes into it."""


class Multiples:
    """Spells a size as a multiple of one of the quotients in `sizes`, if it is known to be one."""

    def __init__(self, sizes: Iterable[sympy.Expr]) -> None:
        divisions = {x for size in sizes for x in size.atoms(FloorDiv)}
        quotients = sorted((x for x in divisions if x.atoms(FloorDiv) == {x}), key=str)
        found = [(*multiple, x) for x in quotients for multiple in _multiples_of(x)]
        wholes = {whole for whole, _, _ in found}
        self._hidden: dict[sympy.Expr, sympy.Dummy] = {}
        self._wholes: dict[sympy.Expr, sympy.Expr] = {}
        # The largest groups come first, since smaller ones can often be counted in them.
        for whole, times, quotient in sorted(found, key=lambda x: -x[1]):
            if whole not in self._wholes and quotient not in wholes:
                count = self._hidden.setdefault(quotient, sympy.Dummy(integer=True, positive=True))
                self._wholes[whole] = times * count
        self._shown = {count: quotient for quotient, count in self._hidden.items()}

    def spell(self, expression: sympy.Expr) -> sympy.Expr:
        expression = expression.xreplace(self._hidden)
        for whole, multiple in self._wholes.items():
            expression = expression.subs(whole, multiple)
        return expression.xreplace(self._shown)


def _multiples_of(quotient: sympy.Expr) -> list[Multiple]:
    sizevars, known = V.graph.sizevars, vars(V.graph).setdefault("fusecheck_multiples", {})
    if quotient not in known:
        equations = (x.expr for x in sizevars.shape_env.guards if isinstance(x.expr, sympy.Eq))
        zeros = (sizevars.simplify(x.lhs - x.rhs) for x in equations)
        known[quotient] = list(filter(None, (_solve(zero, quotient) for zero in zeros)))
    multiples: list[Multiple] = known[quotient]
    return multiples


def _solve(zero: sympy.Expr, quotient: sympy.Expr) -> Multiple | None:
    """The size and `times`, if `zero` is `size - times * quotient` up to a nonzero factor."""
    count = sympy.Dummy()
    others, own = zero.xreplace({quotient: count}).as_independent(count, as_Add=True)
    factor = own / count
    if factor.has(count) or not (factor.is_positive or factor.is_negative):
        return None
    size, times = sympy.fraction(-others / factor)
    is_product = not size.is_Add and size.as_coeff_Mul()[0] == 1 and bool(size.free_symbols)
    return (size, times) if is_product and times.is_Integer and times > 1 else None
