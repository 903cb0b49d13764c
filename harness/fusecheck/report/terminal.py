"""A Plan, and stock beside fixed, for a terminal."""

import dataclasses
import textwrap
from collections.abc import Iterable, Iterator, Mapping

from ..common.sequences import runs
from ..common.text import count, duration, megabytes, name_ranks, printable, short_source
from ..plan import Graph, Launch, Plan, RankPlan
from ..plan.details import group_text
from ..plan.outline import as_one
from ..plan.price.launches import Pricer
from ..plan.price.steps import slowest
from .misses import Entry, cost_of, fixable_misses
from .phrases import (
    access_text,
    distinct_ranks,
    graph_heading,
    misfits,
    remarks,
    title,
    unavoidable,
)
from .server import server_lines
from .step import measured_kernels, opening
from .waste import Waste, waste_of

_LAUNCHES_SHOWN, _MISSES_SHOWN, _NAME_WIDTH = 40, 6, 100


def explanation(plan: Plan, everything: bool = False) -> str:
    """With `everything`, nothing is folded or left out."""
    timelines = plan.timelines()
    lines, timeline = [*misfits(plan)], slowest(timelines)
    lines += [*opening(plan, timeline), ""] if timeline else []
    lines += [title(plan), *server_lines(plan)]
    if plan.is_profiled and timeline:
        return printable("\n".join([*lines, *measured_kernels(timeline, everything), *plan.notes]))
    groups, steps = distinct_ranks(plan), {x.rank: x.microseconds for x in timelines}
    pricer, number = plan.pricer if timeline else None, 1
    for ranks, graphs in groups:
        lines += ["", f"{name_ranks(ranks)}:"] if len(groups) > 1 else [""]
        for graph in graphs:
            lines += [graph_heading(graph), *_launches(_with_prices(graph, pricer), everything)]
        alike = [rank for rank in plan.ranks if rank.rank in ranks]
        if everything:
            lines += _step(alike[0], pricer)
        if not plan.is_imported:
            waste = waste_of(as_one(alike), pricer)
            misses = [*_misses(graphs, everything, steps.get(ranks[0]), bool(waste), number)]
            number += len(fixable_misses(graphs))
            lines += [*[""] * bool(misses or waste), *misses, *_waste(waste, everything)]
    return printable("\n".join([*lines, "", *remarks(plan, everything)]).rstrip())


def _with_prices(graph: Graph, pricer: Pricer | None) -> Graph:
    return dataclasses.replace(
        graph, launches=[_with_price(x, pricer, graph.examples) for x in graph.launches]
    )


def _with_price(launch: Launch, pricer: Pricer | None, examples: Mapping[str, int]) -> Launch:
    """A Plan itself holds a time only for a generated kernel."""
    if pricer is None or launch.microseconds:
        return launch
    return dataclasses.replace(launch, microseconds=pricer.price(launch, examples).microseconds)


def _launch(launch: Launch) -> str:
    facts = [megabytes(launch.bytes)] if launch.bytes else []
    facts += [f"about {launch.microseconds:.1f} us"] if launch.microseconds else []
    facts += ["fp64"] * ("fp64" in (launch.dtypes or ())) + launch.access
    facts += [f"{launch.passes} passes"] * (launch.passes > 1)
    facts += [*(f"{name}={value}" for name, value in launch.arguments.items()), *launch.traits]
    facts += [group_text(launch.group)] if launch.group else []
    if launch.registers is not None:
        facts.append(f"{launch.registers} registers, {count(launch.spills or 0, 'spill')}")
    size = f"[{launch.size}] " if launch.size != "?" else ""
    line = f"{launch.kind:<10} {size}{', '.join(launch.ops)}"
    return f"{line} ({', '.join(facts)})" if facts else line


def _launches(graph: Graph, everything: bool) -> Iterator[str]:
    lines = [_launch(launch) for launch in graph.launches]
    folded = runs(range(len(lines)) if everything else lines)
    if not everything and sum(run.length for run in folded) > _LAUNCHES_SHOWN:
        yield from _distinct_launches(graph)
        return
    for run in folded:
        block = range(run.start, run.start + run.length)
        if run.times > 1 and run.length > 1:
            yield f"      {run.times} times, to {run.start + run.length * run.times}:"
            yield from (f"{at + 1:>5} | {lines[at]}" for at in block)
        else:
            often = f", {run.times} times" * (run.times > 1)
            yield f"{run.start + 1:>5} {lines[run.start]}{often}"


def _step(rank: RankPlan, pricer: Pricer | None) -> Iterator[str]:
    """Yield the step's lines, or none if it only runs the graphs."""
    if rank.step and rank.step.eager_launches():
        yield "the step:"
        for number, x in enumerate(rank.step.in_order(), 1):
            graph = x.graph or 0
            what = (
                _launch(_with_price(x.launch, pricer, {}))
                if x.launch
                else f"{rank.graphs[graph].phase} graph {graph + 1}"
            )
            where = f", on stream {x.stream}" * bool(x.stream) + ", overlapped" * x.overlapped
            yield f"{number:>5} {what}{where}"


def _distinct_launches(graph: Graph) -> Iterator[str]:
    """For layers that do not repeat exactly, as when a residual is stored in every fourth."""
    places: dict[str, list[int]] = {}
    for at, launch in enumerate(graph.launches):
        places.setdefault(str(launch), []).append(at)
    yield "      each distinct launch once, with its mean traffic (--all shows the sequence):"
    for first, *others in places.values():
        mean = sum(graph.launches[at].bytes for at in (first, *others)) // (1 + len(others))
        times = [graph.launches[at].microseconds or 0 for at in (first, *others)]
        mean_time = sum(times) / len(times)
        line = _launch(
            dataclasses.replace(graph.launches[first], bytes=mean, microseconds=mean_time)
        )
        yield f"{first + 1:>5} {line}" + f", {1 + len(others)} times" * bool(others)


def _waste(found: list[Waste], everything: bool) -> Iterator[str]:
    yield from ["copies and syncs, which no fusion removes:"] * bool(found)
    shown = found if everything else found[:_MISSES_SHOWN]
    yield from (f"  {line}" for waste in shown for line in waste.lines())
    if rest := found[len(shown) :]:
        yield f"  and {len(rest)} more (--all shows them)"


def _misses(
    graphs: list[Graph], everything: bool, step: float | None, has_waste: bool, first: int
) -> Iterator[str]:
    """They are numbered from `first`, as `--miss` counts them."""
    entries = fixable_misses(graphs)
    shown = entries if everything else entries[:_MISSES_SHOWN]
    total = cost_of(entries, step)
    if entries:
        yield f"fixable misses, costing {total}:"
    elif graphs and not has_waste:
        yield "no fixable misses"
    for number, entry in enumerate(shown, first):
        heading, *accesses = _miss(entry, len(graphs) > 1, step)
        yield from (f"  {number}.{heading[1:]}", *accesses)
    if rest := entries[len(shown) :]:
        cost = cost_of(rest, step)
        yield f"  and {len(rest)} more, costing {cost} (--all shows them)"
    yield from filter(None, [unavoidable(graphs)])


def _miss(entry: Entry, name_phase: bool, step: float | None) -> Iterator[str]:
    miss = entry.miss
    where = f", {entry.graph.phase}" * name_phase + f", {entry.times} times" * (entry.times > 1)
    yield f"  {cost_of([entry], step)}  {miss.category} on {miss.buffer}{where}: {miss.reason}"
    for access in miss.accesses:
        yield f"      launch {access.launch + 1} {access_text(access)}"
        if access.source:
            yield f"        {short_source(access.source)}"


def side_by_side(runs: Iterable[tuple[str, int, str, int, int, float | None]]) -> list[str]:
    """A table of the cases that ran under both schedulers.

    Each run is its case's name, world size, scheduler, kernel count, the kernels' bytes and the
    step's microseconds.
    """
    cases: dict[tuple[str, int], dict[str, str]] = {}
    times: dict[tuple[str, int], dict[str, float]] = {}
    for name, world_size, scheduler, kernels, moved, microseconds in runs:
        times.setdefault((name, world_size), {})[scheduler] = microseconds or 0
        cases.setdefault((name, world_size), {})[scheduler] = f"{kernels:>3} {moved / 1e6:9.1f} MB"
    both = {key: cells for key, cells in sorted(cases.items()) if len(cells) == 2}
    if not both:
        return []
    heading = "kernels and their traffic"
    width = max([len(heading), *(len(name) for name, _ in both if len(name) <= _NAME_WIDTH)])
    lines = [f"{heading:<{width}}  ranks  {'stock':>16}  {'fixed':>16}"]
    for (name, world_size), cells in both.items():
        stock, fixed = (times[name, world_size][x] for x in ("stock", "fixed"))
        if len(name) > width:
            lines += textwrap.wrap(name, _NAME_WIDTH, subsequent_indent="  ")
            name = ""
        lines.append(f"{name:<{width}}  {world_size:>5}  {cells['stock']}  {cells['fixed']}")
        if 0 < fixed < 0.995 * stock:
            saved = f"{duration(stock - fixed)} of {duration(stock)}"
            lines.append(f"  by estimate, fixed saves {saved} a step")
    return lines
