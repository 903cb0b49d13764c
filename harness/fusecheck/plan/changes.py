"""What changed between two plans' ranks, whatever was renamed."""

from collections.abc import Iterator, Sequence

from ..common.sequences import align
from ..common.text import count, megabytes
from . import eager
from .change import VERDICTS, Change, verdict_of
from .launch import Launch
from .memory import NOISE, alive_at_peak
from .model import Graph, RankPlan, Totals
from .outline import format_for, in_format, rank_outline
from .regroupings import detail_changes, regroupings, without
from .step_changes import condition_changes, step_changes


def comparable_totals(*ranks: RankPlan) -> list[Totals]:
    """For a step, unless one side does not know how often its graphs ran."""
    return [rank.totals(per_step=are_counted(*ranks)) for rank in comparable(*ranks)]


def comparable(*ranks: RankPlan) -> list[RankPlan]:
    """Each with only what all of them tell."""
    oldest = min(map(format_for, ranks))
    return [x if format_for(x) == oldest else in_format([x], oldest)[0] for x in ranks]


def are_counted(*ranks: RankPlan) -> bool:
    return all(graph.calls is not None for rank in ranks for graph in rank.graphs)


def changes_between(
    before: Sequence[RankPlan], after: Sequence[RankPlan], exact: bool = True
) -> list[Change]:
    """The worst first. Unless `exact`, launches are told apart by their kinds alone."""
    pairs: dict[tuple[str, str], tuple[RankPlan, RankPlan, list[int]]] = {}
    for old, new in _paired_ranks(before, after):
        pairs.setdefault((rank_outline(old), rank_outline(new)), (old, new, []))[2].append(new.rank)
    changes: list[Change] = []
    for old, new, ranks in pairs.values():
        folded: dict[tuple[str, ...], Change] = {}
        for change in _rank_changes(old, new, exact):
            change.ranks = ranks if len(pairs) > 1 else []
            first = folded.setdefault((change.summary, *change.details), change)
            if first is not change:
                first.times += change.times
                first.before += change.before
                first.after += change.after
        changes += folded.values()
    return sorted(changes, key=lambda x: (VERDICTS.index(x.verdict), not x.is_fatal))


def _paired_ranks(
    before: Sequence[RankPlan], after: Sequence[RankPlan]
) -> Iterator[tuple[RankPlan, RankPlan]]:
    old = {rank.rank: rank for rank in before}
    for rank in after:
        stand_in = before[-1] if rank is after[-1] and rank.rank else before[0]
        yield old.get(rank.rank, stand_in), rank


def _rank_changes(old: RankPlan, new: RankPlan, exact: bool) -> Iterator[Change]:
    old, new = comparable(old, new)
    left_compiler = list(_eager_changes(old, new))
    if old.graphs and not new.graphs:
        left_compiler.insert(0, Change("regression", "nothing is compiled any more"))
    has_left = any(change.verdict == "regression" for change in left_compiler)
    others = [*_compiled_changes(old, new, exact)]
    if old.step and new.step:
        others += step_changes(old.step, new.step)
    is_fatal = any(change.is_fatal for change in others)
    # What the graphs lost, eager has gained. And a step that cannot run has gained nothing.
    for change in (*left_compiler, *others) if has_left or is_fatal else ():
        change.verdict = "neutral" if change.verdict == "improvement" else change.verdict
    yield from (*left_compiler, *others)


def _eager_changes(old: RankPlan, new: RankPlan) -> Iterator[Change]:
    if old.step and new.step:
        was, now = eager.works_of(old.step), eager.works_of(new.step)
    elif old.eager is None:
        return
    elif new.eager is None:
        yield Change("neutral", "eager work was not seen, so it is not compared")
        return
    elif old.totals().launches > new.totals().launches and _has_outside(old):
        was, now = old.eager, new.eager  # The work may have moved beyond the first or last graph.
    else:
        was, now = old.eager_between_graphs, new.eager_between_graphs
    counted = all(work.times for work in (*was, *now))
    calls = " -> ".join(str(sum(work.times for work in side)) for side in (was, now))
    moved = " -> ".join(megabytes(sum(work.bytes for work in side)) for side in (was, now))
    totals = f": {calls} calls, moving {moved}" * counted
    if more := eager.grown(was, now, counted, NOISE):
        yield Change("regression", f"more work runs in eager{totals}", [*eager.explained(more)])
    elif less := eager.grown(now, was, counted, NOISE):
        yield Change("improvement", f"less work runs in eager{totals}", [*eager.explained(less)])


def _has_outside(rank: RankPlan) -> bool:
    """A golden file has only what ran between the graphs."""
    return any(graph.code for graph in rank.graphs)


def _compiled_changes(old: RankPlan, new: RankPlan, exact: bool) -> Iterator[Change]:
    if exact and (more := len(new.graph_breaks) - len(old.graph_breaks)):
        reasons = [r for r in dict.fromkeys(new.graph_breaks) if r not in old.graph_breaks]
        summary = f"graph breaks: {len(old.graph_breaks)} -> {len(new.graph_breaks)}"
        yield Change(verdict_of(more), summary, reasons)
    for phase in dict.fromkeys(graph.phase for graph in (*old.graphs, *new.graphs)):
        olds, news = (
            [g for g in rank.graphs if g.phase == phase and not g.is_outside_steps]
            for rank in (old, new)
        )
        if len(olds) != len(news):
            yield Change(
                verdict_of(len(news) - len(olds)), f"{phase} graphs: {len(olds)} -> {len(news)}"
            )
            groups = [(olds, news)]
        else:
            groups = [([a], [b]) for a, b in zip(olds, news, strict=True)]
        for before, after in groups:
            paired = len(before) == len(after) == 1 and are_counted(old, new)
            has_steps = all(rank.steps or rank.step for rank in (old, new))
            if paired and has_steps and before[0].times != after[0].times:
                yield _calls_change(before[0], after[0])
            if exact and before and after:
                yield from condition_changes(before, after)
                if not all(rank.step and rank.step.memory for rank in (old, new)):
                    yield from _peak_change(before, after)
            for change in _graph_changes(before, after, exact):
                change.times = max(after[0].times, 1) if paired and change.after else 1
                yield change


def _calls_change(old: Graph, new: Graph) -> Change:
    """Fewer calls are no improvement in themselves: the work may have left the compiler."""
    summary = f"a {new.phase} graph runs {count(new.times, 'time')} a step, not {old.times}"
    return Change("regression" if new.times > old.times else "neutral", summary)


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
    gone: list[Launch] = []
    come: list[Launch] = []
    for same, was, now in align([*map(key, old)], [*map(key, new)]):
        if not same:
            gone += old[was]
            come += new[now]
        elif exact:
            for a, b in zip(old[was], new[now], strict=True):
                yield from _launch_changes(a, b, overlaps)
    # What is in both lists has only moved.
    unmatched: dict[tuple[str, ...], list[Launch]] = {}
    for launch in reversed(come):
        unmatched.setdefault(key(launch), []).append(launch)
    moved = [(a, unmatched[key(a)].pop()) for a in gone if unmatched.get(key(a))]
    if moved:
        yield Change("neutral", f"the order of {count(len(moved), 'launch', 'launches')} changed")
    for a, b in moved if exact else ():
        yield from _launch_changes(a, b, overlaps)
    taken = [launch for pair in moved for launch in pair]
    yield from regroupings(without(gone, taken), without(come, taken), olds, news)


def _peak_change(olds: Sequence[Graph], news: Sequence[Graph]) -> Iterator[Change]:
    """For plans that do not tell the whole step's peak."""
    peaks = [max(graph.peak_bytes for graph in graphs) for graphs in (olds, news)]
    if abs(peaks[1] - peaks[0]) > NOISE * peaks[0]:
        summary = "peak memory: {} -> {}".format(*map(megabytes, peaks))
        alive = alive_at_peak(max(news, key=lambda graph: graph.peak_bytes))
        yield Change(verdict_of(peaks[1] - peaks[0]), summary, alive * (peaks[1] > peaks[0]))


def _launch_changes(
    old: Launch, new: Launch, overlaps: dict[int, list[Launch]]
) -> Iterator[Change]:
    yield from _traffic_change(old, new)
    yield from detail_changes(old, new)
    was, now = (overlaps.get(id(launch), []) for launch in (old, new))
    hidden = [(sum(x.is_matmul for x in side), bool(side)) for side in (was, now)]
    if hidden[0] != hidden[1]:
        what = ", ".join(dict.fromkeys(op for x in max(was, now, key=len) for op in x.ops))[:200]
        is_lost = hidden[1] < hidden[0]
        summary = f"this collective {'lost' if is_lost else 'gained'} overlap with {what}"
        yield Change(
            verdict_of(1 if is_lost else -1), summary, [str(new)], before=[old], after=[new]
        )


def _traffic_change(old: Launch, new: Launch) -> Iterator[Change]:
    if abs(more := new.bytes - old.bytes) > NOISE * old.bytes:
        # At other sizes, other traffic says nothing about the compiler.
        verdict = verdict_of(more) if old.size == new.size else "neutral"
        summary = f"this launch moves {megabytes(new.bytes)}, not {megabytes(old.bytes)}"
        yield Change(verdict, summary, [str(new)], before=[old], after=[new])
