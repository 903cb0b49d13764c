"""Arithmetic that a file or a user has written down. Nothing in it is run as code."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, power: float(base) ** power,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"min": min, "max": max}


def evaluate(formula: str, values: Mapping[str, Any]) -> float:
    """`values` has numbers, and lists of them to index. Raises ValueError with the cause."""
    try:
        return float(_value(_parsed(formula), values))
    except KeyError as error:
        raise ValueError(f"{error.args[0]} has no value") from None
    except (ArithmeticError, IndexError, TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None


@functools.lru_cache(maxsize=4096)
def _parsed(formula: str) -> ast.expr:
    try:
        return ast.parse(formula.strip(), mode="eval").body
    except (SyntaxError, MemoryError):
        raise ValueError("it is not a formula") from None


def _value(node: ast.expr, values: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(int(number) | float(number)):
            return number
        case ast.Name(name):
            return values[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand, values)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](*(float(_value(x, values)) for x in (left, right)))
        case ast.Subscript(ast.Name(name), index):
            return values[name][int(_value(index, values))]
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            return _FUNCTIONS[name](_value(x, values) for x in arguments)
    raise ValueError(f"it cannot hold {ast.unparse(node)[:40]}")
