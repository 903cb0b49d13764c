"""The fixable misses of a step, with those of repeated layers told once."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from ..common.text import megabytes
from ..plan import Graph, Launch, Missed
from .step import share


@dataclass
class Entry:
    """Misses that have one cause at one place in the source. `miss` stands for them all."""

    miss: Missed
    graph: Graph
    bytes: int = 0
    microseconds: float = 0
    pairs: dict[tuple[int, ...], int] = field(default_factory=dict)
    """How often each pair of launches runs in a step."""

    @property
    def times(self) -> int:
        return sum(self.pairs.values())


def cost_of(entries: Sequence[Entry], step: float | None = None) -> str:
    """`step` is the microseconds of the whole step."""
    moved, time = sum(x.bytes for x in entries), sum(x.microseconds for x in entries)
    cost = megabytes(moved) + f", about {time:.1f} microseconds" * (time > 0)
    return f"{cost}, {share(time, step)} of the step" if step and time > 0 else cost


def fixable_misses(graphs: Sequence[Graph]) -> list[Entry]:
    """The costliest in a step first."""
    entries: dict[Hashable, Entry] = {}
    savings: dict[Hashable, float] = {}
    for number, graph in enumerate(graphs):
        places = [_place(graph, launch) for launch in graph.launches]
        for miss in sorted(graph.missed, key=lambda miss: (miss.shared, -miss.bytes)):
            if miss.fixable and graph.times:
                pair = [access.launch for access in miss.accesses]
                cause = graph.phase, miss.category, miss.reason, *(places[at] for at in pair)
                entry = entries.setdefault(cause, Entry(miss, graph))
                entry.bytes += miss.bytes * graph.times
                # Two launches become one only once, however many buffers they share.
                counted = savings.get((cause, number, *pair), 0)
                savings[(cause, number, *pair)] = saved = max(counted, miss.microseconds or 0)
                entry.microseconds += (saved - counted) * graph.times
                entry.pairs[(number, *pair)] = graph.times
    return sorted(entries.values(), key=lambda entry: (-entry.microseconds, -entry.bytes))


def _place(graph: Graph, launch: Launch) -> Hashable:
    return str(launch), frozenset(graph.dataflow[op].source for op in launch.computes)
