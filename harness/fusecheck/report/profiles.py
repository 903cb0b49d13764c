"""A profile of a real run, beside a Plan or beside another profile."""

import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ..common.text import count, duration, name_ranks
from ..plan import Plan, RankPlan
from ..plan.change import Change, verdict_of
from ..plan.outline import rank_groups
from ..plan.price.launches import COMMUNICATION, CONVOLUTIONS, COPIES, MATMULS
from ..plan.price.timeline import Span, Timeline
from ..profiler.importer import UNMARKED
from ..profiler.matching import Match, Measured, match

_NOTICED, _SLOWER_THAN_ESTIMATED, _SLOWER_THAN_MEASURED = 0.01, 0.15, 0.05
_ROWS_SHOWN, _DETAILS_SHOWN = 25, 8


@dataclass
class Row:
    """The launches of a step that have one op and one size."""

    launch: str
    times: float
    estimated: float | None
    measured: float | None


@dataclass
class Comparison:
    changes: list[Change] = field(default_factory=list)
    rows: dict[int, list[Row]] = field(default_factory=dict)
    """For each rank of the profile, the costliest first."""
    lines: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """Why a regression may have gone unseen."""


def beside_plan(plan: Plan, profile: Plan) -> Comparison:
    """A rank that the plan lacks is like the first, or else like the last."""
    found, timelines = Comparison(), {x.rank: x for x in plan.timelines()}
    if not timelines:
        found.doubts.append(f"{plan.workload} has no priced step: capture it again, for a GPU")
        return found
    seen = set[int]()
    for rank in profile.ranks:
        assert rank.step and rank.step.profile
        own = [timelines[rank.rank]] if rank.rank in timelines else timelines.values()
        timeline, matched = min(
            ((x, match(x.spans, rank.step)) for x in own),
            key=lambda pair: len(pair[1].only_planned) + len(pair[1].only_measured),
        )
        seen.add(timeline.rank)
        found.rows[rank.rank] = _rows(matched)
        _judge(matched, [rank.rank] * (len(profile.ranks) > 1), found)
        wall = rank.step.profile.microseconds / matched.steps
        found.lines.append(_summary(rank, matched, timeline.microseconds, wall))
    for ranks in filter(seen.isdisjoint, rank_groups(plan.ranks).values()):
        found.doubts.append(f"the profile lacks {name_ranks(ranks)}, whose step is another")
    worst = max(found.rows.values(), key=lambda rows: sum(x.measured or 0 for x in rows))
    found.lines[:0] = [*_table(worst), ""]
    found.changes.sort(key=lambda change: change.verdict != "regression")
    return found


def _judge(matched: Match, ranks: list[int], found: Comparison) -> None:
    """A collective's kernel also runs while it waits for other ranks, so its time is not judged."""
    pairs = [(x, y) for x, y in matched.pairs if y.part != COMMUNICATION]
    estimated, measured = (_total(pair[side] for pair in pairs) for side in (0, 1))
    lacking, extra = _total(matched.only_planned), _total(matched.only_measured)
    whose = f" of {name_ranks(ranks)}" * bool(ranks)
    if lacking > _total(x for x, _ in matched.pairs):
        found.doubts.append(f"the profile{whose} lacks most of the plan: is it of this program?")
        return
    if matched.only_planned:
        summary = f"{_launches(matched.only_planned, matched)} of the plan did not run"
        found.changes.append(Change("neutral", summary, _listed(matched.only_planned), ranks))
        if lacking > _NOTICED * estimated:
            found.doubts.append(
                f"the profile{whose} lacks {duration(lacking / matched.steps)} of the plan"
            )
    if matched.only_measured:
        summary = (
            f"the real run has {_launches(matched.only_measured, matched)} that the plan lacks"
        )
        counts = any(x.launch.is_kernel or x.part == COMMUNICATION for x in matched.only_measured)
        is_worse = extra - lacking > _NOTICED * measured or (
            counts and len(matched.only_measured) > len(matched.only_planned)
        )
        found.changes.append(
            Change(verdict_of(is_worse), summary, _listed(matched.only_measured), ranks)
        )
    if measured > (1 + _SLOWER_THAN_ESTIMATED) * estimated:
        summary = f"the launches took {measured / estimated:.2f} times as long as estimated"
        found.changes.append(Change("regression", summary, ranks=ranks))


def _time(x: Span | Measured) -> float:
    return x.microseconds if isinstance(x, Measured) else x.price.microseconds


def _total(launches: Iterable[Span | Measured]) -> float:
    return math.fsum(map(_time, launches))


def _label(x: Span | Measured) -> str:
    return x.launch.ops[0] if isinstance(x, Measured) else str(x.launch)


def _launches(launches: list[Span] | list[Measured], matched: Match) -> str:
    return count(math.ceil(len(launches) / matched.steps), "launch", "launches")


def _listed(launches: Iterable[Span | Measured]) -> list[str]:
    groups: dict[str, list[Span | Measured]] = {}
    for launch in launches:
        groups.setdefault(_label(launch), []).append(launch)
    ranked = sorted(groups.items(), key=lambda group: -_total(group[1]))
    lines = [f"{len(x)}x {label} ({duration(_total(x))})" for label, x in ranked[:_DETAILS_SHOWN]]
    return lines + [f"and {len(ranked) - _DETAILS_SHOWN} more"] * (len(ranked) > _DETAILS_SHOWN)


def _rows(matched: Match) -> list[Row]:
    rows: dict[tuple[str, bool, bool], Row] = {}
    entries: list[tuple[Span | None, Measured | None]] = [*matched.pairs]
    entries += ((x, None) for x in matched.only_planned)
    entries += ((None, x) for x in matched.only_measured)
    for planned, seen in entries:
        either = planned or seen
        assert either
        label = _label(either)
        row = rows.setdefault((label, not planned, not seen), Row(label, 0, None, None))
        row.times += 1 / matched.steps
        row.estimated = (row.estimated or 0) + _time(planned) / matched.steps if planned else None
        row.measured = (row.measured or 0) + _time(seen) / matched.steps if seen else None
    return sorted(rows.values(), key=lambda row: -max(row.estimated or 0, row.measured or 0))


def _table(rows: list[Row]) -> Iterator[str]:
    yield f"{'estimated':>10} {'measured':>10} {'times':>6}  launch"
    for row in rows[:_ROWS_SHOWN]:
        times = ("missing" if x is None else duration(x) for x in (row.estimated, row.measured))
        yield "{:>10} {:>10} {:>6.4g}  {}".format(*times, row.times, row.launch[:100])
    if len(rows) > _ROWS_SHOWN:
        yield f"and {len(rows) - _ROWS_SHOWN} more, which --json lists"


def _summary(rank: RankPlan, matched: Match, estimated: float, measured: float) -> str:
    busy = (duration(_total(x[side] for x in matched.pairs) / matched.steps) for side in (0, 1))
    found = count(len(matched.pairs) // matched.steps, "launch", "launches")
    steps = f"; the trace is taken for {matched.steps} steps" * (matched.steps > 1)
    return (
        f"rank {rank.rank}: {found} matched, "
        + "estimated at {} and measured at {}".format(*busy)
        + f"; the step is estimated at {duration(estimated)} and took {duration(measured)} "
        f"under the profiler{steps}"
    )


def beside_profile(before: Plan, after: Plan) -> Comparison:
    found = Comparison()
    was, now = before.timeline, after.timeline
    assert was and now
    olds, news = _by_op(was), _by_op(now)
    shared = olds.keys() & news.keys()
    counts = [sum(len(side[op]) for op in shared) for side in (olds, news)]
    steps = (rank.step for plan in (before, after) for rank in plan.ranks)
    # Another number of steps changes the count of nearly every op, and an edit that of a few.
    are_uneven = max(counts) > 1.5 * min(counts) or (
        shared and statistics.median(len(news[op]) / len(olds[op]) for op in shared) != 1
    )
    if any(x and x.found_by == UNMARKED for x in steps) and are_uneven:
        found.doubts.append(
            "the traces seem to hold different numbers of steps, and do not mark them"
        )
        return found
    parts = [
        {span.price.part for span in side.spans if not span.launch.name.startswith("Memset")}
        for side in (was, now)
    ]
    lacks = [f"all {x}" for x in (MATMULS, CONVOLUTIONS) if x in parts[0] - parts[1]]
    lacks += ["all kernels"] * (not shared or parts[1] == {COPIES} != parts[0])
    if lacks := lacks + ["some ranks"] * (len(after.ranks) < len(before.ranks)):
        found.doubts.append(f"{after.workload} lacks {lacks[-1]} of {before.workload}")
        return found
    more = {op: sum(news.get(op, ())) - sum(olds.get(op, ())) for op in {**olds, **news}}
    details = [
        f"{op}: {len(olds.get(op, ()))} -> {len(news.get(op, ()))} kernels, "
        f"{duration(abs(more[op]))} {'more' if more[op] > 0 else 'less'}"
        for op in sorted(more, key=lambda op: -abs(more[op]))[:_DETAILS_SHOWN]
        if abs(more[op]) > _NOTICED * was.busy_microseconds
    ]
    ratio = now.microseconds / max(was.microseconds, 1e-3)
    if abs(ratio - 1) > _SLOWER_THAN_MEASURED:
        summary = f"the step took {ratio:.2f} times as long"
        found.changes.append(Change(verdict_of(ratio - 1), summary, details))
    elif details:
        found.changes.append(Change("neutral", "some ops took another time", details))
    return found


def _by_op(timeline: Timeline) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {}
    for span in timeline.spans:
        times.setdefault(span.launch.ops[0], []).append(span.price.microseconds)
    return times
