"""Online softmax: a row's maximum and its sum of exponentials in one pass.

Only a sum about the row's own maximum is taken, with a scale that is not negative, as in softmax,
logsumexp and their forms with a temperature. About any other number, the sum would have to be
rescaled, and in a masked row that gives `0 * inf`.
"""

import math

import sympy

from .ir import Apply, Constant, OnlineSum, Reduce, Round, Value, Values, Where, bare, needed_for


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
    largest = _maximum_in(offset)
    is_of_x = largest and largest.reduced == value.reduced and bare(largest.operand) is bare(x)
    if not (largest and is_of_x and _is_not_negative(scale)):
        return None
    total = values.add(OnlineSum("sum", largest.operand, largest.along, largest, scale))
    if largest is not bare(offset):
        return total
    # The online sum takes an infinite maximum for 0. The program does not, and gets NaN.
    return values.apply("add", total, values.apply("sub", largest, largest))


def _maximum_in(offset: Value) -> Reduce | None:
    """The maximum that `offset` equals, allowing for an infinite one being replaced by 0."""
    offset = bare(offset)
    if isinstance(offset, Where):
        size, bound = _operands(offset.condition, "eq") or (offset, offset)
        is_tested = [*map(bare, _operands(size, "abs"))] == [bare(offset.otherwise)]
        if not (is_tested and _number(bound) == math.inf and _number(offset.chosen) == 0):
            return None
        offset = bare(offset.otherwise)
    return offset if type(offset) is Reduce and offset.kind == "max" else None


def _is_not_negative(value: Value) -> bool:
    value = bare(value)
    if isinstance(value, Round):
        return _is_not_negative(value.operand)
    if not isinstance(value, Apply):
        return _number(value) >= 0
    if value.op in ("mul", "truediv", "div_rn"):
        first, second = map(bare, value.operands)
        is_magnitude = _is_sign_of(first, second) or _is_sign_of(second, first)
        return is_magnitude or all(map(_is_not_negative, value.operands))
    return value.op in ("abs", "exp", "sqrt", "rsqrt", "square", "sigmoid")


def _is_sign_of(sign: Value, value: Value) -> bool:
    """Whether `sign` is `where(value >= 0, 1, -1)`.

    Inductor moves a temperature's sign to the logits in that form.
    """
    if not isinstance(sign, Where) or (_number(sign.chosen), _number(sign.otherwise)) != (1, -1):
        return False
    tested, bound = _operands(sign.condition, "ge") or (sign, sign)
    return bare(tested) is value and _number(bound) == 0


def _number(value: Value) -> float:
    """The number that a constant holds, or NaN for any other value."""
    value = bare(value)
    return value.number if isinstance(value, Constant) else math.nan


def _operands(value: Value, op: str) -> tuple[Value, ...]:
    value = bare(value)
    return value.operands if isinstance(value, Apply) and value.op == op else ()
