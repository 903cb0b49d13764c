"""A Plan's structure as text, free of generated names. Golden files and `str(plan)` use it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from ..common.text import count, name_ranks
from .details import DETAILED, WHOLE_STEP, details_of, overlap_text
from .eager import eager_lines, with_most_eager_work
from .launch import UNALIGNED, Launch
from .model import Graph, RankPlan
from .step import Event, Step, fullest_memory

FURTHER = "further, in other calls or on other ranks:"


class Ranked(Protocol):
    """Stands for Plan, which imports this module."""

    ranks: list[RankPlan]


@dataclass
class Ranks:
    ranks: list[RankPlan]


def launch_line(launch: Launch, overlap: str = "") -> str:
    line = f"  {launch.kind:<10} [{launch.size}] {', '.join(launch.ops)} ({launch.bytes:,} bytes)"
    return f"{line}: {details}" if (details := details_of(launch, overlap)) else line


def rank_outline(rank: RankPlan, calls: bool = True) -> str:
    lines = [f"graph breaks: {len(rank.graph_breaks)}"] if rank.graph_breaks else []
    # Without a step or an optimiser, the calls follow the run's length.
    counted = calls and bool(rank.step or rank.steps)
    numbers: dict[tuple[str, ...], int] = {}
    names: dict[int, str] = {}
    for position, graph in enumerate(rank.graphs):
        if not graph.is_outside_steps:
            heading, *launches = text = tuple(_graph_lines(graph, counted))
            # Equal graphs share a number, so that the layers of a model cut into pieces repeat.
            number = numbers.setdefault((graph.phase, *text), len(numbers) + 1)
            names[position] = f"{graph.phase} graph" + f" {number}" * bool(rank.step)
            lines += [names[position] + heading, *launches]
    if rank.step:
        lines += _step_lines(rank, rank.step, names)
    elif rank.eager is not None:
        lines += eager_lines(rank)
    return "\n".join(lines)


def _graph_lines(graph: Graph, counted: bool) -> Iterator[str]:
    facts = (
        count(len(graph.launches), "launch", "launches"),
        count(len(graph.kernels), "kernel"),
        count(graph.allocations, "allocation"),
        f"peak {graph.peak_bytes:,} bytes",
    )
    again = ", recompiled" * graph.recompiled
    often = f", {count(graph.times, 'call')}" * counted
    yield "; ".join([f"{again}{often}: {', '.join(facts)}", *graph_conditions(graph)])
    yield from (launch_line(x, overlap_text(graph, at)) for at, x in enumerate(graph.launches))


def graph_conditions(graph: Graph) -> Iterator[str]:
    if graph.tokens:
        yield f"for {' to '.join(dict.fromkeys(map(str, graph.tokens)))} tokens"
    if graph.cuda_graphs:
        yield f"in {count(graph.cuda_graphs, 'CUDA graph')}"
    if graph.not_in_cuda_graphs:
        yield f"CUDA graphs skip: {graph.not_in_cuda_graphs}"
    yield from (f"if {guard}" for guard in graph.guards)


def _step_lines(rank: RankPlan, step: Step, names: dict[int, str]) -> Iterator[str]:
    facts = [count(sum(1 for _ in rank.launched()), "launch", "launches")]
    if step.memory:
        facts.append(f"peak about {step.memory.tensor_bytes:,} bytes in tensors")
        facts += ["does not fit"] * (not step.memory.fits)
    facts += ["partly unseen"] * step.is_partial
    if step.inputs:
        facts.append(f"{count(step.inputs.tensors, 'input')} of {step.inputs.elements:,} elements")
    yield f"step: {', '.join(facts)}"
    yield from map([_event_line(x, names) for x in step.events].__getitem__, step.order)
    yield from [FURTHER, *map(launch_line, step.further)] if step.further else ()


def _event_line(event: Event, names: dict[int, str]) -> str:
    where = [*[f"stream {event.stream}"] * bool(event.stream), *["overlapped"] * event.overlapped]
    line = launch_line(event.launch) if event.launch else f"  {names[event.graph or 0]}"
    return "; ".join([line, *where])


def beyond(launches: Sequence[Launch], others: Iterable[Sequence[Launch]]) -> list[Launch]:
    """What must be added to `launches` so that each of `others` is among them."""
    known, further = Counter(map(launch_line, launches)), []
    for other in others:
        seen = Counter[str]()
        for launch in other:
            seen[line := launch_line(launch)] += 1
            if seen[line] > known[line]:
                known[line] += 1
                further.append(launch)
    return further


def as_one(ranks: Sequence[RankPlan]) -> RankPlan:
    """The first of ranks that agree, with the most that any does in eager or holds in memory."""
    first, steps = with_most_eager_work(ranks), [rank.step for rank in ranks if rank.step]
    if first.step is None or len(steps) == 1:
        return first
    own, *others = ([*step.eager_launches(), *step.further] for step in steps)
    memory = fullest_memory(steps)
    further = [*first.step.further, *beyond(own, others)]
    alike = zip(
        *([x for x in rank.graphs if not x.is_outside_steps] for rank in ranks), strict=True
    )
    graphs = [x if x.is_outside_steps else _at_worst(next(alike)) for x in first.graphs]
    return replace(first, graphs=graphs, step=replace(first.step, memory=memory, further=further))


def _at_worst(graphs: Sequence[Graph]) -> Graph:
    launches = []
    for alike in zip(*(graph.launches for graph in graphs), strict=True):
        launches.append(replace(alike[0], arithmetic=max(x.arithmetic or 0 for x in alike) or None))
        launches[-1].add_trait(UNALIGNED, any(UNALIGNED in x.traits for x in alike))
    guards = dict.fromkeys(guard for graph in graphs for guard in graph.guards)
    return replace(graphs[0], launches=launches, guards=list(guards))


def rank_groups(ranks: Sequence[RankPlan], calls: bool = True) -> dict[str, list[int]]:
    """Each distinct outline, with the ranks that have it.

    One rank often does more in eager, as when it logs. Unless that is a collective, the ranks
    still agree, and their outline has the most that any of them does.
    """
    groups: dict[str, list[RankPlan]] = {}
    for rank in ranks:
        groups.setdefault(rank_outline(_common_part(rank), calls), []).append(rank)
    return {
        rank_outline(as_one(alike), calls): [rank.rank for rank in alike]
        for alike in groups.values()
    }


def _common_part(rank: RankPlan) -> RankPlan:
    if rank.step is None:
        return replace(rank, eager=rank.eager and [x for x in rank.eager if x.kind == "collective"])
    # The size of an uneven shard, or the layout of what a rank sends, may be its own.
    bare = [
        Event(x.launch and Launch("collective", x.launch.ops, 0, dtypes=x.launch.dtypes), x.graph)
        for x in rank.step.events
    ]
    shared = {
        at for at, x in enumerate(rank.step.events) if not x.launch or x.launch.kind == "collective"
    }
    step = Step(bare, [at for at in rank.step.order if at in shared])
    return replace(rank, graphs=[*map(_without_offsets, rank.graphs)], step=step)


def _without_offsets(graph: Graph) -> Graph:
    """Drop the details that a rank's own offset can change: instructions, alignment and guards."""
    launches = [
        replace(x, arithmetic=None, traits=[trait for trait in x.traits if trait != UNALIGNED])
        for x in graph.launches
    ]
    return replace(graph, launches=launches, guards=[])


def format_for(rank: RankPlan) -> int:
    """The golden format that tells as much as the rank does."""
    return WHOLE_STEP if rank.step else DETAILED if rank.has_details else DETAILED - 1


def in_format(ranks: Sequence[RankPlan], format: int) -> list[RankPlan]:
    """As much of the ranks as a golden file of that format holds."""
    if format >= WHOLE_STEP:
        return list(ranks)
    older = RankPlan.without_step if format == DETAILED else RankPlan.without_details
    return [older(rank) for rank in ranks if rank.graphs] or [older(ranks[0])]


def outline(plan: Ranked, calls: bool = True, format: int = WHOLE_STEP) -> str:
    groups = rank_groups(in_format(plan.ranks, format), calls)
    if len(groups) == 1:
        return next(iter(groups))
    return "\n".join(f"{name_ranks(ranks)}:\n{text}" for text, ranks in groups.items())


def sketch(plan: Ranked) -> str:
    """An outline of only kinds and ops, short enough for an expectation in a test's source."""
    groups: dict[str, list[int]] = {}
    for rank in plan.ranks:
        lines = []
        for graph in rank.graphs:
            lines += [f"# {graph.phase}"] * (len(rank.graphs) > 1)
            lines += (f"{launch.kind}: {', '.join(launch.ops)}" for launch in graph.launches)
        if not rank.graphs:
            lines += (f"{launch.kind}: {', '.join(launch.ops)}" for launch in rank.launched())
        groups.setdefault("\n".join(lines), []).append(rank.rank)
    if len(groups) == 1:
        return next(iter(groups))
    return "\n".join(f"# {name_ranks(ranks)}\n{text}" for text, ranks in groups.items())
