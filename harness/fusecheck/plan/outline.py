"""A Plan's structure as text, free of generated names. Golden files and `str(plan)` use it."""

from collections.abc import Sequence
from typing import Protocol

from ..common.text import count, name_ranks
from .model import Launch, RankPlan


class Ranked(Protocol):
    """A Plan, which is built on this module."""

    ranks: list[RankPlan]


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


def outline(plan: Ranked, calls: bool = True) -> str:
    groups = rank_groups(plan.ranks, calls)
    if len(groups) == 1:
        return next(iter(groups))
    return "\n".join(f"{name_ranks(ranks)}:\n{text}" for text, ranks in groups.items())


def sketch(plan: Ranked) -> str:
    """Kinds and ops alone, which is short enough for an expectation in a test's source."""
    lines = []
    for graph in plan.ranks[0].graphs:
        if len(plan.ranks[0].graphs) > 1:
            lines.append(f"# {graph.phase}")
        lines += (f"{launch.kind}: {', '.join(launch.ops)}" for launch in graph.launches)
    return "\n".join(lines)
