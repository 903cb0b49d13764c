"""A Plan's structure as text, free of generated names. Golden files and `str(plan)` use it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .plan import Launch, Plan, RankPlan


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    return f"rank{'' if len(numbers) == 1 else 's'} {', '.join(numbers)}"


def launch_line(launch: Launch) -> str:
    return f"  {launch.kind:<10} [{launch.size}] {', '.join(launch.ops)} ({launch.bytes:,} bytes)"


def rank_outline(rank: RankPlan, calls: bool = True) -> str:
    """`calls` are told only for optimiser steps: without those, they follow the run's length."""
    lines = [f"graph breaks: {len(rank.graph_breaks)}"] if rank.graph_breaks else []
    for graph in rank.graphs:
        facts = (
            count(len(graph.launches), "launch", "launches"),
            count(len(graph.kernels), "kernel"),
            count(graph.allocations, "allocation"),
            f"peak {graph.peak_bytes:,} bytes",
        )
        again = ", recompiled" if graph.recompiled else ""
        often = f", {count(graph.times, 'call')}" if calls and rank.steps else ""
        lines.append(f"{graph.phase} graph{again}{often}: {', '.join(facts)}")
        lines += map(launch_line, graph.launches)
    return "\n".join(lines)


def rank_groups(ranks: Sequence[RankPlan], calls: bool = True) -> dict[str, list[int]]:
    """Each distinct outline, with the ranks that have it."""
    groups: dict[str, list[int]] = {}
    for rank in ranks:
        groups.setdefault(rank_outline(rank, calls), []).append(rank.rank)
    return groups


def outline(plan: Plan, calls: bool = True) -> str:
    groups = rank_groups(plan.ranks, calls)
    if len(groups) == 1:
        return next(iter(groups))
    return "\n".join(f"{name_ranks(ranks)}:\n{text}" for text, ranks in groups.items())


def sketch(plan: Plan) -> str:
    """Kinds and ops alone, which is short enough for an expectation in a test's source."""
    lines = []
    for graph in plan.graphs:
        if len(plan.graphs) > 1:
            lines.append(f"# {graph.phase}")
        lines += (f"{launch.kind}: {', '.join(launch.ops)}" for launch in graph.launches)
    return "\n".join(lines)
