"""Telling repeated layers once."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from ..plan import Graph, Launch, Missed

_PERIODS_TRIED = 40


@dataclass(frozen=True)
class Run:
    start: int
    length: int
    times: int


def runs(items: Sequence[Hashable]) -> list[Run]:
    """Cover `items` with blocks, each repeated as often as possible."""
    places: dict[Hashable, list[int]] = {}
    for at, item in reversed(list(enumerate(items))):
        places.setdefault(item, []).append(at)
    found, start = [], 0
    while start < len(items):
        later = places[items[start]]
        while later and later[-1] <= start:
            later.pop()
        best = Run(start, 1, 1)
        for again in reversed(later[-_PERIODS_TRIED:]):
            length, end = again - start, again
            while end < len(items) and items[end] == items[end - length]:
                end += 1
            times = (end - start) // length
            if length * (times - 1) > best.length * (best.times - 1):
                best = Run(start, length, times)
        found.append(best)
        start += best.length * best.times
    return found


@dataclass
class Entry:
    """Misses that have one cause at one place in the source. `miss` stands for them all."""

    miss: Missed
    graph: Graph
    bytes: int = 0
    pairs: dict[tuple[int, ...], int] = field(default_factory=dict)
    """How often each pair of launches runs in a step."""

    @property
    def times(self) -> int:
        return sum(self.pairs.values())


def fixable_misses(graphs: Sequence[Graph]) -> list[Entry]:
    """The costliest in a step first."""
    entries: dict[Hashable, Entry] = {}
    for number, graph in enumerate(graphs):
        places = [_place(graph, launch) for launch in graph.launches]
        for miss in sorted(graph.missed, key=lambda miss: (miss.shared, -miss.bytes)):
            if miss.fixable and graph.times:
                pair = [access.launch for access in miss.accesses]
                cause = graph.phase, miss.category, miss.reason, *(places[at] for at in pair)
                entry = entries.setdefault(cause, Entry(miss, graph))
                entry.bytes += miss.bytes * graph.times
                entry.pairs[(number, *pair)] = graph.times
    return sorted(entries.values(), key=lambda entry: -entry.bytes)


def _place(graph: Graph, launch: Launch) -> Hashable:
    return str(launch), frozenset(graph.dataflow[op].source for op in launch.computes)
