"""What changed between two plans' ranks, whatever was renamed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..common.sequences import align
from ..common.text import count, megabytes, name_ranks, short_source
from . import eager
from .details import differences
from .model import Graph, Launch, RankPlan, Totals
from .outline import alive_at_peak, rank_outline

VERDICTS = ("regression", "improvement", "neutral")
_NOISE = 0.01
"""Traffic and peak memory may move by this share before it counts."""


@dataclass
class Change:
    verdict: str
    """`regression`, `improvement` or `neutral`."""
    summary: str
    details: list[str] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    times: int = 1
    before: list[Launch] = field(default_factory=list, repr=False)
    after: list[Launch] = field(default_factory=list, repr=False)

    @property
    def heading(self) -> str:
        where = f" on {name_ranks(self.ranks)}" if self.ranks else ""
        times = f", {self.times} times" * (self.times > 1)
        return f"{self.verdict}{where}{times}: {self.summary}"


def comparable_totals(*ranks: RankPlan) -> list[Totals]:
    """For a step, unless one side does not know how often its graphs ran."""
    return [rank.totals(per_step=are_counted(*ranks)) for rank in ranks]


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
    return sorted(changes, key=lambda change: VERDICTS.index(change.verdict))


def _paired_ranks(
    before: Sequence[RankPlan], after: Sequence[RankPlan]
) -> Iterator[tuple[RankPlan, RankPlan]]:
    old = {rank.rank: rank for rank in before}
    for rank in after:
        stand_in = before[-1] if rank is after[-1] and rank.rank else before[0]
        yield old.get(rank.rank, stand_in), rank


def _rank_changes(old: RankPlan, new: RankPlan, exact: bool) -> Iterator[Change]:
    if new.has_details and not old.has_details:
        new = new.without_details()
    elif old.has_details and not new.has_details:
        old = old.without_details()
    left_compiler = list(_eager_changes(old, new))
    yield from left_compiler
    has_left = any(change.verdict == "regression" for change in left_compiler)
    for change in _compiled_changes(old, new, exact):
        if has_left and change.verdict == "improvement":  # What the graphs lost, eager has gained.
            change.verdict = "neutral"
        yield change


def _eager_changes(old: RankPlan, new: RankPlan) -> Iterator[Change]:
    if old.eager is None:
        return
    if new.eager is None:
        yield Change("neutral", "eager work was not seen, so it is not compared")
        return
    was, now = old.eager_between_graphs, new.eager_between_graphs
    if old.totals().launches > new.totals().launches and _has_outside(old):
        was, now = old.eager, new.eager  # The work may have moved beyond the first or last graph.
    counted = all(work.times for work in (*was, *now))
    calls = " -> ".join(str(sum(work.times for work in side)) for side in (was, now))
    moved = " -> ".join(megabytes(sum(work.bytes for work in side)) for side in (was, now))
    totals = f": {calls} calls, moving {moved}" * counted
    if more := eager.grown(was, now, counted, _NOISE):
        yield Change("regression", f"more work runs in eager{totals}", [*eager.explained(more)])
    elif less := eager.grown(now, was, counted, _NOISE):
        yield Change("improvement", f"less work runs in eager{totals}", [*eager.explained(less)])


def _has_outside(rank: RankPlan) -> bool:
    """A golden file has only what ran between the graphs."""
    return any(graph.code for graph in rank.graphs)


def _compiled_changes(old: RankPlan, new: RankPlan, exact: bool) -> Iterator[Change]:
    if exact and (more := len(new.graph_breaks) - len(old.graph_breaks)):
        reasons = [r for r in dict.fromkeys(new.graph_breaks) if r not in old.graph_breaks]
        summary = f"graph breaks: {len(old.graph_breaks)} -> {len(new.graph_breaks)}"
        yield Change(_verdict(more), summary, reasons)
    for phase in dict.fromkeys(graph.phase for graph in (*old.graphs, *new.graphs)):
        olds, news = ([g for g in rank.graphs if g.phase == phase] for rank in (old, new))
        if len(olds) != len(news):
            yield Change(
                _verdict(len(news) - len(olds)), f"{phase} graphs: {len(olds)} -> {len(news)}"
            )
            groups = [(olds, news)]
        else:
            groups = [([a], [b]) for a, b in zip(olds, news, strict=True)]
        for before, after in groups:
            paired = len(before) == len(after) == 1 and are_counted(old, new)
            if paired and old.steps and new.steps and before[0].times != after[0].times:
                yield _calls_change(before[0], after[0])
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
            gone, come = gone + old[was], come + new[now]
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
    yield from _regroupings(_without(gone, taken), _without(come, taken), olds, news)
    peaks = [max((graph.peak_bytes for graph in graphs), default=0) for graphs in (olds, news)]
    if exact and olds and news and abs(peaks[1] - peaks[0]) > _NOISE * peaks[0]:
        summary = "peak memory: {} -> {}".format(*map(megabytes, peaks))
        alive = alive_at_peak(max(news, key=lambda graph: graph.peak_bytes))
        yield Change(_verdict(peaks[1] - peaks[0]), summary, alive * (peaks[1] > peaks[0]))


def _launch_changes(
    old: Launch, new: Launch, overlaps: dict[int, list[Launch]]
) -> Iterator[Change]:
    yield from _traffic_change(old, new)
    yield from _detail_changes(old, new)
    was, now = (overlaps.get(id(launch), []) for launch in (old, new))
    hidden = [(sum(x.is_matmul for x in side), bool(side)) for side in (was, now)]
    if hidden[0] != hidden[1]:
        what = ", ".join(dict.fromkeys(op for x in max(was, now, key=len) for op in x.ops))[:200]
        is_lost = hidden[1] < hidden[0]
        summary = f"this collective {'lost' if is_lost else 'gained'} overlap with {what}"
        yield Change(_verdict(1 if is_lost else -1), summary, [str(new)], before=[old], after=[new])


def _detail_changes(old: Launch, new: Launch) -> Iterator[Change]:
    for worse, what in differences(old, new):
        yield Change(_verdict(worse), f"this launch {what}", [str(new)], before=[old], after=[new])


def _traffic_change(old: Launch, new: Launch) -> Iterator[Change]:
    if abs(more := new.bytes - old.bytes) > _NOISE * old.bytes:
        # At other sizes, other traffic says nothing about the compiler.
        verdict = _verdict(more) if old.size == new.size else "neutral"
        summary = f"this launch moves {megabytes(new.bytes)}, not {megabytes(old.bytes)}"
        yield Change(verdict, summary, [str(new)], before=[old], after=[new])


def _regroupings(
    gone: list[Launch], come: list[Launch], olds: Sequence[Graph], news: Sequence[Graph]
) -> Iterator[Change]:
    for whole, parts in _covered(gone, come):
        cost = _bytes(parts) - whole.bytes
        summary = f"this kernel split into {len(parts)}, costing {megabytes(cost)}"
        details = [str(whole), *(f"into {part}" for part in parts), *_because(parts, news)]
        yield Change("regression", summary, details, before=[whole], after=parts)
        gone, come = _without(gone, [whole]), _without(come, parts)
    for whole, parts in _covered(come, gone):
        saving = _bytes(parts) - whole.bytes
        summary = f"{len(parts)} kernels fused into one, " + (
            f"saving {megabytes(saving)}" if saving >= 0 else f"costing {megabytes(-saving)}"
        )
        details = [*map(str, parts), f"into {whole}", *_because(parts, olds, "they were apart ")]
        verdict = "improvement" if saving >= -_NOISE * whole.bytes else "regression"
        yield Change(verdict, summary, details, before=parts, after=[whole])
        come, gone = _without(come, [whole]), _without(gone, parts)
    if gone or come:
        more = _bytes(come) - _bytes(gone)
        verdict = _verdict(len(come) - len(gone))
        if verdict == "neutral" and abs(more) > _NOISE * _bytes(gone) and not _resized(gone, come):
            verdict = _verdict(more)
        if verdict == "neutral" and _is_slower(gone, come):
            verdict = "regression"
        if len(gone) == len(come):
            for old, new in zip(gone, come, strict=True):
                yield from _detail_changes(old, new) if old.kind == new.kind else ()
                if (old.kind, new.kind) == ("pointwise", "reduction") and new.dtypes is not None:
                    yield Change("regression", "a pointwise kernel now reduces", [str(new)])
        elif _in_fp64(come) and not _in_fp64(gone):
            yield Change("regression", "this launch works in fp64", [str(_in_fp64(come)[0])])
        summary = f"{count(len(gone), 'launch', 'launches')} became {len(come)}"
        details = [*(f"- {launch}" for launch in gone), *(f"+ {launch}" for launch in come)]
        details = list(dict.fromkeys(details))
        yield Change(verdict, summary, [*details, *_because(come, news)], before=gone, after=come)


def _is_slower(gone: list[Launch], come: list[Launch]) -> bool:
    """Well beyond the estimates' error, and not for another size."""
    if _resized(gone, come) or not all(x.microseconds for x in (*gone, *come)):
        return False
    before, after = (sum(x.microseconds or 0 for x in side) for side in (gone, come))
    return after > 1.2 * before + 1


def _in_fp64(launches: list[Launch]) -> list[Launch]:
    return [launch for launch in launches if "fp64" in (launch.dtypes or ())]


def _resized(gone: list[Launch], come: list[Launch]) -> bool:
    return any(a.size != b.size for a, b in zip(gone, come, strict=True))


def _covered(wholes: list[Launch], parts: list[Launch]) -> list[tuple[Launch, list[Launch]]]:
    wholes, parts = ([x for x in launches if x.is_kernel] for launches in (wholes, parts))
    if len(parts) <= len(wholes):
        return []
    found = coverings([set(x.ops) for x in wholes], [set(x.ops) for x in parts])
    return [(wholes[whole], [parts[at] for at in pieces]) for whole, pieces in found]


def _because(parts: Sequence[Launch], graphs: Sequence[Graph], lead: str = "") -> Iterator[str]:
    for graph in graphs:
        inside = {at for at, x in enumerate(graph.launches) if any(x is part for part in parts)}
        misses = [m for m in graph.missed if all(a.launch in inside for a in m.accesses)]
        for miss in sorted(misses, key=lambda miss: (miss.shared, -miss.bytes))[:1]:
            yield f"{lead}because ({miss.category}): {miss.reason}"
            yield from (f"  {short_source(source)}" for source in miss.sources)


def _without(launches: Sequence[Launch], others: Sequence[Launch]) -> list[Launch]:
    ids = set(map(id, others))
    return [launch for launch in launches if id(launch) not in ids]


def _bytes(launches: Sequence[Launch]) -> int:
    return sum(launch.bytes for launch in launches)


def _verdict(more: int) -> str:
    return "regression" if more > 0 else "improvement" if more < 0 else "neutral"


def coverings(wholes: list[set[str]], parts: list[set[str]]) -> list[tuple[int, list[int]]]:
    """The positions of each whole whose ops are spread over several parts, and of those parts."""
    found, free = [], list(range(len(parts)))
    for position, ops in enumerate(wholes):
        pieces, covered = list[int](), set[str]()
        # A kernel that is split off may gain an op or two, such as a copy.
        fitting = [at for at in free if 2 * len(parts[at] & ops) > len(parts[at] - {"copy"})]
        for at in fitting:
            follows = pieces and at == pieces[-1] + 1 and parts[at] != parts[pieces[0]]
            spare = len(free) - len(pieces) >= len(wholes) - position
            if not parts[at] & ops <= covered or (follows and spare):
                pieces.append(at)
                covered |= parts[at]
        free = [at for at in free if at not in pieces]
        if len(pieces) > 1:
            found.append((position, pieces))
    return found
