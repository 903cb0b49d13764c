"""Whether a plan is better or worse than the recorded one, and why."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..common.files import from_plain_data
from ..common.text import count, duration, megabytes, short_source
from ..plan import Plan, RankPlan
from ..plan.change import VERDICTS, Change
from ..plan.changes import comparable_totals
from ..plan.details import lacking
from ..plan.outline import Ranks, as_one, in_format, outline, rank_groups
from ..plan.price.launches import Pricer
from ..plan.step import fullest_memory
from ..plan.text_diff import short_diff
from ..plan.verdict import SIZES_ALONE, Judgement, judge
from .format import Golden, format_of, has_calls
from .matching import holds
from .reader import ranks_of

_CHANGES_SHOWN, _FEW_LAUNCHES = 4, 12
_UNNOTICED = 0.002


@dataclass
class Verdict:
    label: str
    """`regression` if any part is one, else `improvement` if any part is one, else `neutral`."""
    summary: str
    reasons: list[str]
    diff: str
    totals: str = ""
    source: str = ""
    """The user's line of the worst change."""

    def __str__(self) -> str:
        return "\n".join(filter(None, [*self.reasons, self.diff]))


@dataclass
class Proposal:
    """A change to a golden file or an inline expectation."""

    file: str
    release: str
    before: str | None
    """What is recorded, for this very release."""
    after: str
    verdict: Verdict
    test: str = ""
    target: str = ""
    literal: int | None = None
    """Which of the file's inline expectations it is."""
    digest: str = ""
    """A digest of the source around the file's inline expectations."""

    @property
    def place(self) -> tuple[str, str | int]:
        """A literal holds one text for all releases."""
        return self.file, self.release if self.literal is None else self.literal

    @property
    def title(self) -> str:
        """The test, and which of its expectations."""
        if not self.test:
            return self.file
        if self.literal is not None:
            return f"{self.test} (inline)"
        stem, _, device = self.file.rpartition("/")[2].removesuffix(".txt").rpartition(".")
        return f"{self.test} ({', '.join([*stem.split('@')[1:], device])})"

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Proposal":
        return from_plain_data(data, cls)


def in_order(proposals: Iterable[Proposal]) -> list[Proposal]:
    return sorted(proposals, key=lambda x: (VERDICTS.index(x.verdict.label), x.title, x.release))


def tally(proposals: Iterable[Proposal]) -> str:
    found = Counter(proposal.verdict.label for proposal in proposals)
    return ", ".join(
        count(found[label], "neutral change" if label == "neutral" else label)
        for label in VERDICTS
        if found[label]
    )


def judge_against(golden: Golden, release: str, after: Plan | str) -> Verdict:
    """`after` is an outline, or a Plan, which also knows why its fusions were missed."""
    nearest = golden.nearest(release) if golden.plans else release
    verdict = _judge(golden.plans.get(nearest), after)
    if nearest != release and verdict.diff:
        note = f"torch {release} is not listed there: compared with {nearest}, the nearest"
        verdict.reasons.insert(0, note)
    return verdict


def judge_inline(before: str, after: str, is_plan: bool) -> Verdict:
    """A plan's sketch cannot be priced. More launches may be a split, and fewer prove nothing."""
    diff = short_diff(before, after)
    old, new = (sum(line[:1] != "#" for line in text.splitlines()) for text in (before, after))
    if not before or not is_plan or old == new:
        return Verdict("neutral", "the text changed" if before else "a new expectation", [], diff)
    summary = f"{count(old, 'launch', 'launches')} became {new}"
    if new > old:
        return Verdict("regression", summary, [], diff)
    return Verdict(
        "neutral", summary, ["cannot tell whether the step is faster: a sketch has no sizes"], diff
    )


def _judge(before: str | None, after: Plan | str) -> Verdict:
    text = outline(after) if isinstance(after, Plan) else after
    new = after.ranks if isinstance(after, Plan) else ranks_of(after)
    if before is None:
        return Verdict("neutral", "a new plan", [], short_diff("", text), _totals(new))
    if before == text:
        return Verdict("neutral", "the same plan on a new release", [], "", _totals(new))
    old = ranks_of(before)
    if added := lacking(format_of(before), format_of(text)):
        new = in_format(new, format_of(before))
        # Without the older format, every line would differ.
        text = outline(Ranks(new), has_calls(before))
        if not isinstance(after, Plan):  # A newer outline has a step in place of the eager totals.
            before = re.sub(r"\neager: .*(\n .*)*", "", before)
            old = ranks_of(before)
        if holds(before, text):
            return Verdict("neutral", f"the same plan, now with {added}", [], "", _totals(new))
    if len(old) == 1 and isinstance(after, Plan) and len(rank_groups(new)) == 1:
        new = [as_one(new)]
    if len(new) == 1:  # A single rank stands for all ranks.
        new = [dataclasses.replace(new[0], rank=rank.rank) for rank in old]
    pricer = after.pricer if isinstance(after, Plan) else Pricer()
    judged = judge(old, new, (pricer, pricer))
    changes = judged.changes or [Change("neutral", "sizes, allocations or a few bytes changed")]
    reasons = [line for change in changes[:_CHANGES_SHOWN] for line in _told(change, new)]
    if rest := changes[_CHANGES_SHOWN:]:
        reasons.append(f"and {count(len(rest), 'more change')}")
    first = changes[0]
    opening = _time(judged, after.step.microseconds if isinstance(after, Plan) else None)
    # A step that does not fit matters more than its time.
    reasons.insert(len(reasons) if first.rule == "fit" else 0, opening + _peaks(old, new))
    diff, line = short_diff(before, text), short_source(first.source or "")
    return Verdict(first.verdict, first.brief, reasons, diff, _totals(old, new), line)


def _time(judged: Judgement, microseconds: float | None) -> str:
    """The recorded launches are priced roughly, so the time before gets the range of both ways."""
    now = f"; it now takes about {duration(microseconds or 0)}" * bool(microseconds)
    if judged.sizes == SIZES_ALONE:
        return f"{judged.sizes}, so the step's time is not judged{now}"
    if judged.sign is None:
        why = judged.doubt or "a golden file holds no times, and `fusecheck diff` prices both sides"
        return f"cannot tell whether the step is slower: {why}{now}"
    judgement = f"by its price the step is {('no slower', 'slower', 'faster')[judged.sign]}"
    if not (microseconds and judged.ratios):
        return judgement + now
    if judged.sign and all(abs(ratio - 1) < _UNNOTICED for ratio in judged.ratios):
        return f"{judgement} on the GPU, though the host hides that here{now}"
    before = sorted(microseconds / ratio for ratio in judged.ratios if ratio)
    was = " to ".join(dict.fromkeys(map(duration, before)))
    return f"{judgement}: it took roughly {was}, and now takes about {duration(microseconds)}"


def _peaks(*sides: Sequence[RankPlan]) -> str:
    memories = [fullest_memory(x.step for x in ranks if x.step) for ranks in sides]
    peaks = [megabytes(memory.tensor_bytes) for memory in memories if memory]
    return f"; tensors at its peak: {' -> '.join(peaks)}" * (len(peaks) == len(sides))


def _told(change: Change, ranks: Sequence[RankPlan]) -> list[str]:
    return [change.heading + _place(change, ranks), *(f"  {x}" for x in change.explanation())]


def _place(change: Change, ranks: Sequence[RankPlan]) -> str:
    """Where in a long graph the change is, to tell which of many like layers has it."""
    for graph in (graph for rank in ranks for graph in rank.graphs):
        for at, launch in enumerate(graph.launches, 1):
            if change.after and launch is change.after[0] and len(graph.launches) > _FEW_LAUNCHES:
                return f", {'first ' * (change.times > 1)}at launch {at} of {len(graph.launches)}"
    return ""


def _totals(*sides: Sequence[RankPlan]) -> str:
    totals = comparable_totals(*(ranks[0] for ranks in sides))
    numbers = " -> ".join(str(each.kernels) for each in totals)
    moved = " -> ".join(megabytes(each.bytes) for each in totals)
    return f"{numbers} kernel{'s' * (numbers != '1')}, {moved}"
