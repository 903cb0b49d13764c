"""What changed between two plans' ranks, whatever was renamed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..common.sequences import align
from ..common.text import count, megabytes, name_ranks, short_source
from .model import Graph, Launch, RankPlan, Totals
from .outline import rank_outline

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

    gone: list[Launch] = []
    come: list[Launch] = []
    for same, was, now in align([*map(key, old)], [*map(key, new)]):
        if not same:
            gone, come = gone + old[was], come + new[now]
        elif exact:
            for a, b in zip(old[was], new[now], strict=True):
                yield from _traffic_change(a, b)
    # What is in both lists has only moved.
    unmatched: dict[tuple[str, ...], list[Launch]] = {}
    for launch in reversed(come):
        unmatched.setdefault(key(launch), []).append(launch)
    moved = [(a, unmatched[key(a)].pop()) for a in gone if unmatched.get(key(a))]
    if moved:
        yield Change("neutral", f"the order of {count(len(moved), 'launch', 'launches')} changed")
    for a, b in moved if exact else ():
        yield from _traffic_change(a, b)
    taken = [launch for pair in moved for launch in pair]
    yield from _regroupings(_without(gone, taken), _without(come, taken), olds, news)
    peaks = [max((graph.peak_bytes for graph in graphs), default=0) for graphs in (olds, news)]
    if exact and olds and news and abs(peaks[1] - peaks[0]) > _NOISE * peaks[0]:
        yield Change(
            _verdict(peaks[1] - peaks[0]), "peak memory: {} -> {}".format(*map(megabytes, peaks))
        )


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
        summary = f"{count(len(gone), 'launch', 'launches')} became {len(come)}"
        details = [*(f"- {launch}" for launch in gone), *(f"+ {launch}" for launch in come)]
        details = list(dict.fromkeys(details))
        yield Change(verdict, summary, [*details, *_because(come, news)], before=gone, after=come)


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
