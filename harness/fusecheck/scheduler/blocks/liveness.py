"""Which of a program's values are in registers at the same time."""

import sympy

from .program import Program, dtype_of
from .values import Value

Held = list[tuple[frozenset[sympy.Symbol], float]]
"""The axes of each value, and the registers that one of its elements takes."""


def held_at_once(program: Program) -> list[Held]:
    """What is alive when all loads are in flight, and during each reduction."""
    order = [*program.loads, *(value for value in program.values if value.op != "load")]
    last_use = {x: at for at, value in enumerate(order) for x in value.inputs}
    first_use = {x: at for at, value in reversed([*enumerate(order)]) for x in value.inputs}
    sums = [value for value in order if value.reduced & program.swept]

    def width(value: Value, now: int) -> float:
        is_packed = value.op == "load" and first_use[value] > now
        return dtype_of(value.buffer).itemsize / 4 if is_packed else 1

    def held(now: int) -> Held:
        alive = (x for x in order[: now + 1] if last_use.get(x, 0) > now and x not in sums)
        return [*((x.axes, width(x, now)) for x in alive), *((x.axes | x.reduced, 1) for x in sums)]

    reductions = (at for at, value in enumerate(order) if value.reduced and value not in sums)
    return [held(now) for now in (len(program.loads) - 1, *reductions)]
