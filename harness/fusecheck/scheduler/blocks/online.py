"""Online softmax: a row's maximum and its sum of exponentials in one pass.

For any `y` that is the same along the row, `sum(exp((x - y) * k))` is the sum about the row's
maximum `m`, times `exp((m - y) * k)`. So softmax, logsumexp and their scaled forms share one sum.
"""

import math

import sympy

from .ir import Apply, Cast, Constant, OnlineSum, Reduce, Value, Values, Where, needed_for


def as_online_sum(value: Value, values: Values, loop: frozenset[sympy.Symbol]) -> Value | None:
    """`value` in terms of an OnlineSum, if it is a sum that waits for a maximum along `loop`."""
    if not (type(value) is Reduce and value.kind == "sum" and loop <= value.reduced):
        return None
    if not (found := _operands(value.operand, "exp")):
        return None
    one: Value = values.add(Constant(1.0, value.dtype))
    exponent, scale = found[0], one
    if found := _operands(exponent, "mul"):
        exponent, scale = sorted(found, key=lambda x: x.axes.isdisjoint(loop))
    elif found := _operands(exponent, "truediv") or _operands(exponent, "div_rn"):
        exponent, scale = found[0], values.apply("truediv", one, found[1])
    if not (found := _operands(exponent, "sub")):
        return None
    x, offset = found
    if not value.reduced.isdisjoint(offset.axes | scale.axes):
        return None
    if any(earlier.reduced & loop for earlier in needed_for([scale], values.all())):
        return None
    for largest in needed_for([offset], values.all()):
        is_maximum = isinstance(largest, Reduce) and largest.kind == "max"
        if is_maximum and largest.reduced == value.reduced and _bare(largest.inputs[0]) is _bare(x):
            assert isinstance(largest, Reduce)
            total = values.add(OnlineSum("sum", largest.operand, largest.along, largest, scale))
            gap = values.apply("sub", _finite(largest, values), offset)
            return values.apply("mul", total, values.apply("exp", values.apply("mul", gap, scale)))
    return None


def _finite(value: Value, values: Values) -> Value:
    zero, infinity = (values.add(Constant(x, value.dtype)) for x in (0.0, math.inf))
    is_infinite = values.apply("eq", values.apply("abs", value), infinity)
    return values.add(Where(is_infinite, zero, value))


def _operands(value: Value, op: str) -> tuple[Value, ...]:
    value = _bare(value)
    return value.operands if isinstance(value, Apply) and value.op == op else ()


def _bare(value: Value) -> Value:
    """Without the casts that change nothing in registers."""
    while isinstance(value, Cast) and value.dtype == value.operand.dtype and not value.rounds:
        value = value.operand
    return value
