"""Inductor's index expressions as functions of integers, since substituting in sympy is slow."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import sympy

Point = Mapping[sympy.Symbol, int]
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": lambda base, power: base**power if base else 0,
    "FloorDiv": lambda a, b: a // (b or 1),
    "CleanDiv": lambda a, b: a // (b or 1),
    "CeilDiv": lambda a, b: -(-a // (b or 1)),
    "Mod": lambda a, b: a % (b or 1),
    "PythonMod": lambda a, b: a % (b or 1),
    "ModularIndexing": lambda a, b, c: a // (b or 1) % (c or 1),
    "Min": min,
    "Max": max,
    "Abs": abs,
}


@functools.lru_cache(maxsize=4096)
def as_function(index: sympy.Expr) -> Callable[[Point], Any]:
    """`index` as a function of a point.

    A symbol that the point lacks counts as 0, and an unknown function as its first argument.
    """
    if index.is_Symbol:
        return lambda point: point.get(index, 0)
    if not index.args:
        number = float(index) if index.is_Number and index.is_finite else 0
        return lambda point: int(number) if number == int(number) else number
    combine = _FUNCTIONS.get(type(index).__name__, lambda first, *_: first)
    parts = [as_function(part) for part in index.args]
    return lambda point: combine(*[part(point) for part in parts])


@functools.lru_cache(maxsize=4096)
def divisions_in(index: sympy.Expr) -> frozenset[sympy.Expr]:
    found = frozenset().union(*map(divisions_in, index.args))
    name = type(index).__name__
    return found | {index} if "Div" in name or "Mod" in name else found
