"""A Plan's structure as text, free of generated names. Golden files and `str(plan)` use it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from ..common.text import count, megabytes, name_ranks, short_source
from .details import details_of, overlap_text
from .eager import eager_lines, with_most_eager_work
from .model import Graph, Launch, RankPlan

_IN_ORDER = re.compile(r"\S|  collective ")


class Ranked(Protocol):
    """A Plan, which is built on this module."""

    ranks: list[RankPlan]


@dataclass
class Ranks:
    ranks: list[RankPlan]


def launch_line(launch: Launch, overlap: str = "") -> str:
    line = f"  {launch.kind:<10} [{launch.size}] {', '.join(launch.ops)} ({launch.bytes:,} bytes)"
    return f"{line}: {details}" if (details := details_of(launch, overlap)) else line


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
        lines += (launch_line(x, overlap_text(graph, at)) for at, x in enumerate(graph.launches))
    lines += () if rank.eager is None else eager_lines(rank)
    return "\n".join(lines)


def rank_groups(ranks: Sequence[RankPlan], calls: bool = True) -> dict[str, list[int]]:
    """Each distinct outline, with the ranks that have it.

    One rank often does more in eager, as when it logs. Unless that is a collective, the ranks
    still agree, and their outline has the most that any of them does.
    """
    groups: dict[str, list[RankPlan]] = {}
    for rank in ranks:
        collectives = rank.eager and [x for x in rank.eager if x.kind == "collective"]
        groups.setdefault(rank_outline(replace(rank, eager=collectives), calls), []).append(rank)
    return {
        rank_outline(with_most_eager_work(alike), calls): [rank.rank for rank in alike]
        for alike in groups.values()
    }


def outline(plan: Ranked, calls: bool = True, details: bool = True) -> str:
    groups = rank_groups([x if details else x.without_details() for x in plan.ranks], calls)
    if len(groups) == 1:
        return next(iter(groups))
    return "\n".join(f"{name_ranks(ranks)}:\n{text}" for text, ranks in groups.items())


def sketch(plan: Ranked) -> str:
    """Kinds and ops alone, which is short enough for an expectation in a test's source."""
    groups: dict[str, list[int]] = {}
    for rank in plan.ranks:
        lines = []
        for graph in rank.graphs:
            lines += [f"# {graph.phase}"] * (len(rank.graphs) > 1)
            lines += (f"{launch.kind}: {', '.join(launch.ops)}" for launch in graph.launches)
        groups.setdefault("\n".join(lines), []).append(rank.rank)
    if len(groups) == 1:
        return next(iter(groups))
    return "\n".join(f"# {name_ranks(ranks)}\n{text}" for text, ranks in groups.items())


def alive_at_peak(graph: Graph, limit: int = 5) -> list[str]:
    """Where the peak comes from. It has names and lines, so it is no part of an outline."""
    lines = []
    for live in graph.at_peak[:limit]:
        names = ", ".join(live.names[:4]) + f" and {len(live.names) - 4} more" * (
            len(live.names) > 4
        )
        where = f", from {short_source(live.source)}" if live.source else ""
        lines.append(f"alive at the peak: {megabytes(live.bytes)} in {names}{where}")
    return lines


def is_reordering(before: str, after: str) -> bool:
    """Whether two outlines differ only in the order of launches that are no collectives.

    That is all that swapping two independent statements does. What the order can cost, which is
    memory and overlap, stands in the graph's line and in the collectives'.
    """

    def parts(text: str) -> list[tuple[list[str], list[str]]]:
        blocks = (block.split("\n") for block in re.split(r"\n(?! )", text))
        return [([x for x in lines if _IN_ORDER.match(x)], sorted(lines)) for lines in blocks]

    return parts(before) == parts(after)
