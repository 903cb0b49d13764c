"""A kernel's dataflow: values that vary along axes."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any

import sympy

ACCESSES = ("load", "store", "index_expr")
"""Ops whose arguments are a buffer or dtype, an index, a value or guard, and lookups."""
_DEAR = ("exp", "expm1", "log", "log1p", "sigmoid", "tanh", "erf", "sin", "cos", "pow", "sqrt")


class Unsupported(Exception):
    """These nodes stay as Inductor scheduled them."""


@dataclass(eq=False)
class Value:
    op: str
    """One of Inductor's elementwise ops, one of ACCESSES, `lookup`, `choose` or `reduce`."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    axes: frozenset[sympy.Symbol] = frozenset()

    @property
    def inputs(self) -> list["Value"]:
        return [arg for arg in self.args if isinstance(arg, Value)]

    @property
    def is_dear(self) -> bool:
        """Whether it takes about ten instructions, and not one."""
        return self.op in _DEAR

    @property
    def buffer(self) -> str:
        return str(self.args[0])

    @property
    def index(self) -> sympy.Expr:
        return self.args[1]

    @property
    def reduced(self) -> frozenset[sympy.Symbol]:
        """The axes that a `reduce` removes. Its arguments are: kind, dtype, operand, axes."""
        return frozenset(self.args[3]) if self.op == "reduce" else frozenset()


def symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def lookup_symbol(position: int) -> sympy.Symbol:
    """Stands in an index for the access's lookup at this position, which is a loaded number."""
    return symbol(f"indirect{position}")


class Values:
    """Makes each distinct value once, and keeps them in an order in which they can be computed."""

    def __init__(self, axes: Container[sympy.Symbol]) -> None:
        self._axes = axes
        self._known: dict[Any, Value] = {}

    def make(self, op: str, *args: Any, **kwargs: Any) -> Value:
        # By repr, since 0.0, -0.0, 0 and False are equal.
        plain = (x if isinstance(x, Value | sympy.Basic) else repr(x) for x in args)
        key = (op, *plain, repr(kwargs))
        if key not in self._known:
            value = Value(op, args, kwargs)
            axes = {axis for operand in value.inputs for axis in operand.axes}
            if op in ACCESSES:
                axes.update(x for x in value.index.free_symbols if x in self._axes)
            value.axes = frozenset(axes) - value.reduced
            self._known[key] = value
        return self._known[key]

    def all(self) -> list[Value]:
        return list(self._known.values())


def needed_for(
    roots: Iterable[Value], order: list[Value], is_known: Callable[[Value], bool] = lambda _: False
) -> list[Value]:
    """`roots` and what they are computed from, as in `order`, short of what is known."""
    needed = {root for root in roots if not is_known(root)}
    for value in reversed(order):
        if value in needed:
            needed.update(operand for operand in value.inputs if not is_known(operand))
    return [value for value in order if value in needed]
