"""The order in which an access visits memory, whatever formula spells it.

The formula is evaluated at the example sizes, and the nest of strided loops that produces the same
addresses is worked out from samples.
"""

import functools
import math
import operator
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import sympy

Address = Callable[[Sequence[int]], int]
Loop = tuple[int, int]

_SAMPLES = 24
_FUNCTIONS: dict[str, Callable[..., int]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "ModularIndexing": lambda value, divisor, modulus: value // divisor % modulus,
    "Identity": lambda value: value,
    "Abs": abs,
    "Min": min,
    "Max": max,
}


@dataclass(frozen=True)
class Pattern:
    loops: tuple[Loop, ...]
    """Each loop's length and stride, innermost first."""
    offset: int

    @property
    def moving(self) -> tuple[Loop, ...]:
        return _merged([loop for loop in self.loops if loop[1]])

    @property
    def elements(self) -> int:
        return math.prod(length for length, _ in self.moving)

    @property
    def steps(self) -> int:
        return math.prod(length for length, _ in self.loops)

    @property
    def footprint(self) -> tuple[Loop, ...]:
        """A form of the loops that is equal for patterns with the same elements in any order."""
        return _merged(sorted(self.moving, key=lambda loop: abs(loop[1])))

    @property
    def by_rows(self) -> tuple[Loop, ...]:
        """The loops without an innermost broadcast, which a reduction can serve from a register."""
        return self.loops[1:] if self.loops and self.loops[0][1] == 0 else self.loops

    def share_within(self, other: "Pattern") -> float:
        """The share of this pattern's elements that `other` visits too, estimated from samples."""
        chance = random.Random(0)
        samples = (
            self.offset + sum(chance.randrange(length) * stride for length, stride in self.moving)
            for _ in range(64)
        )
        return sum(map(other._visits, samples)) / 64

    def _visits(self, address: int) -> bool:
        lowest = self.offset + sum((n - 1) * stride for n, stride in self.moving if stride < 0)
        left = address - lowest
        for length, stride in reversed(self.footprint):
            left -= min(max(left, 0) // abs(stride), length - 1) * abs(stride)
        return left == 0


@functools.lru_cache(maxsize=4096)
def pattern_of(
    index: sympy.Expr, variables: tuple[sympy.Symbol, ...], lengths: tuple[int, ...]
) -> Pattern | None:
    """The pattern of `index`, or None if no nest of strided loops gives its addresses."""
    try:
        formula = _compiled(sympy.sympify(index), variables)

        def address(step: int) -> int:
            values = []
            for length in reversed(lengths):
                step, value = divmod(step, length)
                values.append(value)
            return formula(values[::-1])

        return _fit(address, math.prod(lengths))
    except (KeyError, ZeroDivisionError):
        return None


def _fit(address: Callable[[int], int], steps: int) -> Pattern | None:
    offset, loops, inner = address(0), [], 1
    while inner < steps:
        stride, length = address(inner) - offset, None
        for candidate in sympy.divisors(steps // inner)[1:]:
            probes = {candidate - 1, candidate // 2, length or 1}
            if any(address(k * inner) != offset + k * stride for k in probes):
                break
            length = candidate
        if length is None:
            return None
        loops.append((length, stride))
        inner *= length
    chance = random.Random(0)
    for step in (steps - 1, *(chance.randrange(steps) for _ in range(_SAMPLES if steps else 0))):
        expected, left = offset, step
        for length, stride in loops:
            left, position = divmod(left, length)
            expected += position * stride
        if address(step) != expected:
            return None
    return Pattern(_merged(loops), offset)


def _merged(loops: Sequence[Loop]) -> tuple[Loop, ...]:
    merged: list[Loop] = []
    for length, stride in loops:
        if merged and stride == merged[-1][0] * merged[-1][1]:
            merged[-1] = merged[-1][0] * length, merged[-1][1]
        else:
            merged.append((length, stride))
    return tuple(merged)


def _compiled(expr: sympy.Expr, variables: tuple[sympy.Symbol, ...]) -> Address:
    if expr.is_Integer:
        constant = int(expr)
        return lambda values: constant
    if expr in variables:
        return operator.itemgetter(variables.index(expr))
    function = _FUNCTIONS[type(expr).__name__]
    parts = [_compiled(part, variables) for part in expr.args]
    return lambda values: function(*(part(values) for part in parts))
