"""What changed between two ranks, whatever was renamed. `verdict.py` then weighs it."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ..common.sequences import align
from ..common.text import count, megabytes
from . import eager
from .change import Change, by_price, by_rule
from .launch import Launch
from .memory import NOISE, alive_at_peak
from .model import Graph, RankPlan, Totals
from .outline import beyond, format_for, in_format
from .regroupings import detail_changes, regroupings, without
from .step_changes import condition_changes, peak_change, step_changes


def comparable_totals(*ranks: RankPlan) -> list[Totals]:
    """For a step, unless one side does not know how often its graphs ran."""
    return [rank.totals(per_step=are_counted(*ranks)) for rank in comparable(*ranks)]


def comparable(*ranks: RankPlan) -> list[RankPlan]:
    """Each with only what all of them tell."""
    oldest = min(map(format_for, ranks))
    return [x if format_for(x) == oldest else in_format([x], oldest)[0] for x in ranks]


def are_counted(*ranks: RankPlan) -> bool:
    return all(graph.calls is not None for rank in ranks for graph in rank.graphs)


def changes_between(old: RankPlan, new: RankPlan, exact: bool) -> Iterator[Change]:
    """Of ranks that are `comparable`. Unless `exact`, launches are told apart by kind alone."""
    if old.graphs and not new.graphs:
        yield by_rule("eager", "nothing is compiled any more")
    yield from _eager_changes(old, new)
    yield from _compiled_changes(old, new, exact)
    if old.step and new.step:
        yield from step_changes(old.step, new.step)


def _eager_changes(old: RankPlan, new: RankPlan) -> Iterator[Change]:
    if old.step and new.step:
        was, now = eager.works_of(old.step), eager.works_of(new.step)
        sides = [[*step.eager_launches(), *step.further] for step in (old.step, new.step)]
    elif old.eager is None:
        return
    elif new.eager is None:
        yield by_price("eager work was not seen, so it is not compared")
        return
    else:
        was, now = old.eager, new.eager
        sides = [[x.as_launch() for x in side for _ in range(x.times or 1)] for side in (was, now)]
    counted = all(work.times for work in (*was, *now))
    calls = " -> ".join(str(sum(work.times for work in side)) for side in (was, now))
    moved = " -> ".join(megabytes(sum(work.bytes for work in side)) for side in (was, now))
    totals = f": {calls} calls, moving {moved}" * counted
    more, less = eager.grown(was, now, counted, NOISE), eager.grown(now, was, counted, NOISE)
    if more or less:
        amounts = [(len(side), sum(x.bytes for x in side)) for side in sides]
        way = "less" if not more else "more" if amounts[1] > amounts[0] or not less else "other"
        gone, come = beyond(sides[1], sides[:1]), beyond(sides[0], sides[1:])
        yield by_price(
            f"{way} work runs in eager{totals}", [*eager.explained(more or less)], gone, come
        )


def _compiled_changes(old: RankPlan, new: RankPlan, exact: bool) -> Iterator[Change]:
    if exact and (more := len(new.graph_breaks) - len(old.graph_breaks)):
        reasons = [r for r in dict.fromkeys(new.graph_breaks) if r not in old.graph_breaks]
        summary = f"graph breaks: {len(old.graph_breaks)} -> {len(new.graph_breaks)}"
        yield by_price(summary, reasons * (more > 0), leaning=more)
    for phase in dict.fromkeys(graph.phase for graph in (*old.graphs, *new.graphs)):
        olds, news = (
            [g for g in rank.graphs if g.phase == phase and not g.is_outside_steps]
            for rank in (old, new)
        )
        if len(olds) != len(news):
            summary = f"{phase} graphs: {len(olds)} -> {len(news)}"
            again = [sum(graph.recompiled for graph in side) for side in (olds, news)]
            if again[1] > again[0]:
                yield by_rule("recompile", summary, [*new.recompiles][:3])
            else:
                yield by_price(summary, leaning=len(news) - len(olds))
            groups = [(olds, news)]
        else:
            groups = [([a], [b]) for a, b in zip(olds, news, strict=True)]
        for before, after in groups:
            paired = len(before) == len(after) == 1 and are_counted(old, new)
            has_steps = all(rank.steps or rank.step for rank in (old, new))
            if paired and has_steps and (more := after[0].times - before[0].times):
                often = f"{count(after[0].times, 'time')} a step, not {before[0].times}"
                yield by_price(f"a {phase} graph runs {often}", leaning=more)
            if exact and before and after:
                yield from condition_changes(before, after)
                if not all(rank.step and rank.step.memory for rank in (old, new)):
                    yield from _peak_change(before, after)
            for change in _graph_changes(before, after, exact):
                change.times = max(after[0].times, 1) if paired and change.after else 1
                yield change


def _graph_changes(olds: Sequence[Graph], news: Sequence[Graph], exact: bool) -> Iterator[Change]:
    old, new = ([x for graph in graphs for x in graph.launches] for graphs in (olds, news))

    def key(launch: Launch) -> tuple[str, ...]:
        return (launch.kind, *launch.ops) if exact else (launch.kind,)

    overlaps = {
        id(launch): graph.overlapped(at)
        for graph in (*olds, *news)
        for at, launch in enumerate(graph.launches)
        if launch.kind == "collective"
    }
    was, now = (
        Counter(_collective(x) for x in side if x.kind == "collective") for side in (old, new)
    )
    for op in (op for op in now if was[op] and was[op] != now[op]):
        summary = f"{was[op]} {op} became {now[op]}"
        sides = [[x for x in side if _collective(x) == op] for side in (old, new)]
        moved_before, moved_after = (sum(x.bytes for x in side) for side in sides)
        if now[op] > was[op] and moved_after <= (1 + NOISE) * moved_before:
            yield by_rule("split", summary, [], *sides)
        else:
            yield by_price(summary, [], *sides, leaning=now[op] - was[op])
        yield from detail_changes(sides[0][0], sides[1][0])
        old, new = without(old, sides[0]), without(new, sides[1])
    gone: list[Launch] = []
    come: list[Launch] = []
    for same, these, those in align([*map(key, old)], [*map(key, new)]):
        if not same:
            gone += old[these]
            come += new[those]
        elif exact:
            for a, b in zip(old[these], new[those], strict=True):
                yield from _launch_changes(a, b, overlaps)
    # What is in both lists has only moved.
    unmatched: dict[tuple[str, ...], list[Launch]] = {}
    for launch in reversed(come):
        unmatched.setdefault(key(launch), []).append(launch)
    moved = [(a, unmatched[key(a)].pop()) for a in gone if unmatched.get(key(a))]
    if moved:
        yield by_price(f"the order of {count(len(moved), 'launch', 'launches')} changed")
    for a, b in moved if exact else ():
        yield from _launch_changes(a, b, overlaps)
    taken = [launch for pair in moved for launch in pair]
    yield from regroupings(without(gone, taken), without(come, taken), olds, news)


def _collective(launch: Launch) -> str:
    return "".join(launch.ops[:1]).rstrip("_").removesuffix("_coalesced")


def _peak_change(olds: Sequence[Graph], news: Sequence[Graph]) -> Iterator[Change]:
    """For plans that do not tell the whole step's peak."""
    was, now = (max(graph.peak_bytes for graph in graphs) for graphs in (olds, news))
    alive = alive_at_peak(max(news, key=lambda graph: graph.peak_bytes))
    yield from peak_change(was, now, f"peak memory: {megabytes(was)} -> {megabytes(now)}", alive)


def _launch_changes(
    old: Launch, new: Launch, overlaps: dict[int, list[Launch]]
) -> Iterator[Change]:
    if abs(new.bytes - old.bytes) > NOISE * old.bytes:
        summary = f"this launch moves {megabytes(new.bytes)}, not {megabytes(old.bytes)}"
        yield by_price(summary, [str(new)], [old], [new])
    elif old.size != new.size and old.is_kernel:
        yield by_price(
            f"this launch has the size {new.size}, not {old.size}", [str(new)], [old], [new]
        )
    yield from detail_changes(old, new)
    was, now = (overlaps.get(id(launch), []) for launch in (old, new))
    hidden = [(sum(x.is_matmul for x in side), bool(side)) for side in (was, now)]
    if hidden[0] != hidden[1]:
        what = ", ".join(dict.fromkeys(op for x in max(was, now, key=len) for op in x.ops))[:200]
        is_lost = hidden[1] < hidden[0]
        summary = f"this collective {'lost' if is_lost else 'gained'} overlap with {what}"
        yield by_price(summary, [str(new)], [old], [new], 1 if is_lost else -1)
