"""Whether a plan is better or worse than the recorded one, and why."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from ..outline import count, outline
from ..plan import Plan, RankPlan
from ..report.changes import short_diff
from ..report.diff import Change, changes_between
from ..report.words import megabytes
from .format import ranks_of

_CHANGES_SHOWN, _DETAILS_SHOWN = 4, 12


@dataclass
class Verdict:
    label: str
    """`regression` if any part is one, else `improvement` if any part is one, else `neutral`."""
    summary: str
    reasons: list[str]
    diff: str
    totals: str = ""

    def __str__(self) -> str:
        return "\n".join(filter(None, [*self.reasons, self.diff]))


def judge(before: str | None, after: Plan | str) -> Verdict:
    """Of two outlines. A Plan in place of the second knows why its fusions were missed."""
    text = outline(after) if isinstance(after, Plan) else after
    new = after.ranks if isinstance(after, Plan) else ranks_of(after)
    if before is None:
        return Verdict("neutral", "a new plan", [], short_diff("", text), _totals(new))
    old = ranks_of(before)
    if len(new) == 1:  # It stands for all ranks.
        new = [dataclasses.replace(new[0], rank=rank.rank) for rank in old]
    changes = changes_between(old, new) or [
        Change("neutral", "sizes, allocations or a few bytes changed")
    ]
    reasons = [line for change in changes[:_CHANGES_SHOWN] for line in _told(change, new)]
    if rest := changes[_CHANGES_SHOWN:]:
        reasons.append(f"and {count(len(rest), 'more change')}")
    first = changes[0]
    summary = first.summary + f" ({first.times} times)" * (first.times > 1)
    return Verdict(first.verdict, summary, reasons, short_diff(before, text), _totals(old, new))


def _told(change: Change, ranks: Sequence[RankPlan]) -> list[str]:
    details = list(change.details)
    if len(details) > _DETAILS_SHOWN:  # The cause comes last.
        details[_DETAILS_SHOWN - 4 : -3] = ["..."]
    return [change.heading + _place(change, ranks), *(f"  {detail}" for detail in details)]


def _place(change: Change, ranks: Sequence[RankPlan]) -> str:
    """Which of many like layers it is in."""
    for graph in (graph for rank in ranks for graph in rank.graphs):
        for at, launch in enumerate(graph.launches, 1):
            if change.after and launch is change.after[0] and len(graph.launches) > _DETAILS_SHOWN:
                return f", {'first ' * (change.times > 1)}at launch {at} of {len(graph.launches)}"
    return ""


def _totals(*sides: Sequence[RankPlan]) -> str:
    kernels = [[x for x in ranks[0].launches() if x.is_kernel] for ranks in sides]
    numbers = " -> ".join(str(len(each)) for each in kernels)
    moved = " -> ".join(megabytes(sum(x.bytes for x in each)) for each in kernels)
    return f"{numbers} kernel{'s' * (numbers != '1')}, {moved}"
