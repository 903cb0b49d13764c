"""Where a peak of memory comes from, in words. They name source lines, so no outline has them."""

from collections.abc import Iterable

from ..common.text import megabytes, short_source
from .model import Graph, RankPlan
from .step import Memory

NOISE = 0.01
"""Traffic and peak memory may move by this share before it counts."""


def memories_of(ranks: Iterable[RankPlan]) -> dict[int, Memory]:
    """The memory of each rank whose step tells it."""
    return {x.rank: x.step.memory for x in ranks if x.step and x.step.memory}


def alive_at_peak(graph: Graph, limit: int = 5) -> list[str]:
    lines = []
    for live in graph.at_peak[:limit]:
        names = ", ".join(live.names[:4]) + f" and {len(live.names) - 4} more" * (
            len(live.names) > 4
        )
        where = f", from {short_source(live.source)}" if live.source else ""
        lines.append(f"alive at the peak: {megabytes(live.bytes)} in {names}{where}")
    return lines


def held_at_peak(memory: Memory, limit: int | None = 5) -> list[str]:
    """Lines that say what is alive at the peak, first by kind and then by source line."""
    kinds = ", ".join(f"{megabytes(size)} {kind}" for kind, size in memory.by_kind.items())
    return [
        *[f"by kind: {kinds}"] * bool(kinds),
        *(
            f"alive at the peak: {megabytes(held.bytes)} in {held.kind}"
            + (f", from {short_source(held.source)}" if held.source else "")
            for held in memory.by_line[:limit]
        ),
    ]


def peak_text(memory: Memory) -> str:
    peak, reserved, capacity = map(
        megabytes, (memory.peak_bytes, memory.reserved_bytes, memory.capacity)
    )
    return f"{peak} at its peak, {reserved} reserved, of the {capacity} that the GPU can give"
