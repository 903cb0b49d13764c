"""Telling repeated layers once."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ..plan import Graph, Missed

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
    """Misses that have one cause at one place in the source."""

    miss: Missed
    graph: Graph
    times: int = 0
    bytes: int = 0


def cause(miss: Missed) -> tuple[Hashable, ...]:
    return miss.category, miss.reason, miss.shared, miss.buffer, *miss.sources


def fixable_misses(graphs: Sequence[Graph]) -> list[Entry]:
    """The costliest first."""
    entries: dict[Hashable, Entry] = {}
    for graph in graphs:
        for miss in graph.missed:
            if miss.fixable:
                entry = entries.setdefault((graph.phase, cause(miss)), Entry(miss, graph))
                entry.times, entry.bytes = entry.times + 1, entry.bytes + miss.bytes
    return sorted(entries.values(), key=lambda entry: -entry.bytes)
