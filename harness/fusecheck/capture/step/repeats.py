"""Finding the steps of a program that has no optimiser.

Layers repeat too, but each has its own weights. A step is over when the same line reads the same
weight again.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from ..memory.ledger import Buffer
from .tape import Ran, Tape


@dataclass(frozen=True)
class Repeat:
    start: int
    end: int
    """`start` and `end` are the tape positions of the last whole repeat."""
    times: int
    weight_bytes: int
    """The bytes of the weights that each repeat reads."""


def last_repeat(tape: Tape) -> Repeat | None:
    runs = [
        (at, x.what) for at, x in enumerate(tape.entries, tape.first) if isinstance(x.what, Ran)
    ]
    # The first batch was there before the model too, but it is gone before the last one runs.
    last = max((run.number for _, run in runs if run.weights), default=0)
    uses: dict[tuple[Hashable, Buffer | None], list[int]] = {}
    for at, run in runs:
        for weight in dict.fromkeys(run.weights):
            if weight.released_at is None or weight.released_at >= last:
                uses.setdefault((_site(run), weight), []).append(at)
    if len(uses) <= 1 and all(len(found) == 1 for found in uses.values()):
        uses = {}
        for at, run in (x for x in runs if x[1].runs_model):  # Loading a model repeats too.
            uses.setdefault((_site(run), None), []).append(at)
    times = _usual_count(uses, learns=any(run.is_in_backward for _, run in runs))
    found = [positions for positions in uses.values() if len(positions) == times > 1]
    if not found:
        return None
    *_, start, end = min(found, key=lambda positions: positions[-1])
    weights = {weight for (_, weight), found in uses.items() if weight and len(found) >= times}
    return Repeat(start, end, times, sum(weight.size for weight in weights))


def _site(run: Ran) -> Hashable:
    return run.what if isinstance(run.what, int) else (run.what.ops[0], run.what.source)


def _usual_count(uses: dict[tuple[Hashable, Buffer | None], list[int]], learns: bool) -> int:
    """How often most of the weights' bytes are read. A table that all layers share has few.

    A loop that `learns` may run its model several times for each update, and the update counts.
    """
    counts: dict[Hashable, list[int]] = {}
    for (site, weight), positions in uses.items():
        counts.setdefault(weight or site, []).append(len(positions))
    votes = Counter[int]()
    for what, found in counts.items():
        times = min((x for x in found if x > 1), default=1) if learns else max(found)
        votes[times] += max(1, what.size) if isinstance(what, Buffer) else 1
    return max(votes, key=lambda times: (votes[times], times), default=0)
