"""Which of a program's values are in registers at the same time."""

import sympy

from .ir import Load, Value
from .program import BlockProgram

LiveValues = list[tuple[frozenset[sympy.Symbol], float]]
"""The axes of each value, and the registers that one of its elements takes."""


def live_values(program: BlockProgram) -> list[LiveValues]:
    """What is alive when all loads are in flight, and during each reduction."""
    order = [*program.loads, *(x for x in program.values if not isinstance(x, Load))]
    last_use = {x: at for at, value in enumerate(order) for x in value.inputs}
    first_use = {x: at for at, value in reversed([*enumerate(order)]) for x in value.inputs}
    sums = [value for value in order if value.reduced & program.grid_strided]

    def width(value: Value, now: int) -> float:
        if isinstance(value, Load) and first_use[value] > now:
            return value.stored_as.itemsize / 4  # A load stays packed until its first use.
        return max(1, value.dtype.itemsize / 4)

    def live(now: int) -> LiveValues:
        alive = (x for x in order[: now + 1] if last_use.get(x, 0) > now and x not in sums)
        return [*((x.axes, width(x, now)) for x in alive), *((x.axes | x.reduced, 1) for x in sums)]

    reductions = (at for at, value in enumerate(order) if value.reduced and value not in sums)
    return [live(now) for now in (len(program.loads) - 1, *reductions)]
