"""Whether an outline still holds, although its text may differ in ways that cost nothing."""

import re
from collections.abc import Iterator

from ..plan.details import DETAILED, is_like_arithmetic
from ..plan.memory import NOISE
from .format import format_of

_ESTIMATE = re.compile(r"about (\d[\d,]*) (bytes|ops)")
_INPUTS = re.compile(r", \d+ inputs? of [\d,]+ elements$")
"""The inputs' sizes only help to judge a change, and are no change themselves."""
_ORDERED_IN_GRAPH = re.compile(r"  collective ")
_ORDERED_IN_STEP = re.compile(r"  (collective |sync |\w+ graph )")
Line = tuple[str, list[tuple[int, str]]]
"""Its text without the estimates, and each estimate with its unit."""


def holds(recorded: str | None, found: str) -> bool:
    """Launches other than collectives may change places, as when two statements are swapped.

    What an order can cost, which is memory and overlap, stands in the headings and in the
    collectives' lines. A format before 4 does not tell that, so it must match exactly.
    """
    if recorded == found or recorded is None or format_of(recorded) < DETAILED:
        return recorded == found
    before, after = list(_in_fixed_order(recorded)), list(_in_fixed_order(found))
    return len(before) == len(after) and all(map(_is_like, before, after))


def _in_fixed_order(outline: str) -> Iterator[Line]:
    for block in re.split(r"\n(?! )", outline):
        heading, *lines = block.split("\n")
        is_step, free = heading.startswith("step: "), list[Line]()
        ordered = _ORDERED_IN_STEP if is_step else _ORDERED_IN_GRAPH
        yield _parsed(_INPUTS.sub("", heading))
        for line in lines:
            if not ordered.match(line):
                free.append(_parsed(line))
                continue
            if is_step:  # An eager launch stays between the same graphs and collectives.
                yield from sorted(free)
                free = []
            yield _parsed(line)
        yield from sorted(free)


def _parsed(line: str) -> Line:
    estimates = [(int(x[1].replace(",", "")), x[2]) for x in _ESTIMATE.finditer(line)]
    return _ESTIMATE.sub(r"about \2", line), estimates


def _is_like(old: Line, new: Line) -> bool:
    return old[0] == new[0] and all(
        abs(now - was) <= NOISE * was if unit == "bytes" else is_like_arithmetic(was, now)
        for (was, unit), (now, _) in zip(old[1], new[1], strict=True)
    )
