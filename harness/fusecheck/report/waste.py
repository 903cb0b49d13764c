"""What a step could save beside its missed fusions: whole copies, and waits for the host."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..common.text import duration, megabytes, short_source
from ..plan import Graph, Launch, RankPlan
from ..plan.copies import why_copied
from ..plan.launch import ROUTINE_REASONS, SYNCS
from ..plan.lines import Lines
from ..plan.price.launches import Pricer

_LARGE_BYTES, _LARGE_SHARE = 1 << 20, 0.05
"""A copy counts from this size, or from this share of the step's traffic."""


@dataclass
class Waste:
    """Launches that do the same for one line."""

    what: str
    reason: str
    source: str | None
    times: int = 0
    bytes: int = 0
    microseconds: float = 0

    def lines(self) -> Iterator[str]:
        facts = [megabytes(self.bytes)] * bool(self.bytes)
        facts += [f"about {duration(self.microseconds)}"] * bool(self.microseconds)
        facts += [f"{self.times} times"] * (self.times > 1)
        amounts = f" ({', '.join(facts)})" * bool(facts)
        yield self.what + amounts + f": {self.reason}" * bool(self.reason)
        yield from [f"    {short_source(self.source)}"] if self.source else []


def waste_of(rank: RankPlan, pricer: Pricer | None) -> list[Waste]:
    """The costliest first."""
    launches: list[tuple[Launch, Graph | None, int]] = [
        *((x, graph, graph.times) for graph in rank.graphs for x in graph.launches),
        *((x, None, 1) for x in (rank.step.eager_and_further() if rank.step else ())),
    ]
    large = min(_LARGE_BYTES, _LARGE_SHARE * sum(x.bytes * times for x, _, times in launches))
    lines, found = Lines(rank), dict[tuple[str | None, ...], Waste]()
    for launch, graph, times in launches:
        if times and (told := _describe(launch, graph, large)):
            source = lines.main_line([launch])
            waste = found.setdefault((*told, source), Waste(*told, source))
            waste.times += times
            waste.bytes += times * launch.bytes * launch.is_copy
            if pricer and launch.is_copy:
                price = pricer.price(launch, graph.examples if graph else {})
                waste.microseconds += times * price.microseconds
    return sorted(found.values(), key=lambda x: (-x.microseconds, -x.bytes))


def _describe(launch: Launch, graph: Graph | None, large: float) -> tuple[str, str] | None:
    if SYNCS in launch.traits:
        return f"a host sync in {', '.join(launch.ops)}", "the GPU runs dry before the host goes on"
    if not launch.is_copy or launch.kind == "copy" or launch.bytes < max(1, large):
        return None
    reason = why_copied(graph, launch) if graph else launch.reason
    return "a copy of a whole tensor", "" if reason in ROUTINE_REASONS else reason or ""
