"""Phrases that the terminal and the HTML page share."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ..common.text import count, megabytes, name_ranks
from ..plan import Access, Graph, Plan, RankPlan
from ..plan.eager import explained, works_of
from ..plan.memory import alive_at_peak, held_at_peak, memories_of, peak_text
from ..plan.outline import graph_conditions, rank_groups


def case_name(plan: Plan) -> str:
    settings = [f"{name}={value}" for name, value in {**plan.params, **plan.config}.items()]
    return plan.workload + (f"({', '.join(settings)})" if settings else "")


def title(plan: Plan) -> str:
    if plan.is_imported:
        version = f", from torch {plan.torch}" * (plan.torch != "unknown")
        return f"{plan.workload}: output code of {count(len(plan.ranks), 'rank')}{version}"
    if plan.is_profiled:
        return f"{plan.workload}: a profile of {count(len(plan.ranks), 'rank')}"
    facts = f"target {plan.target}, torch {plan.torch}, world size {plan.world_size}"
    return f"{case_name(plan)}: {facts}, {plan.scheduler} scheduler"


def distinct_ranks(plan: Plan) -> list[tuple[list[int], list[Graph]]]:
    """Each set of ranks that have the same plan, with its graphs."""
    graphs = {rank.rank: rank.graphs for rank in plan.ranks}
    return [(ranks, graphs[ranks[0]]) for ranks in rank_groups(plan.ranks).values()]


def graph_heading(graph: Graph) -> str:
    facts = (
        count(len(graph.launches), "launch", "launches"),
        count(len(graph.kernels), "kernel"),
        count(graph.allocations, "allocation"),
        f"peak {megabytes(graph.peak_bytes)}",
    )
    often = f", {count(graph.times, 'call')}" * (graph.times != 1)
    often = ", outside the steps" if graph.is_outside_steps else often
    heading = f"{graph.phase} graph{', recompiled' * graph.recompiled}{often}: {', '.join(facts)}"
    return "; ".join([heading, *graph_conditions(graph)])


def misfits(plan: Plan) -> Iterator[str]:
    """The line that comes first if the step does not fit."""
    memories = memories_of(plan.ranks)
    if over := {rank: memory for rank, memory in memories.items() if not memory.fits}:
        where = f" on {name_ranks(over)}" * (plan.world_size > 1)
        worst = max(over.values(), key=lambda memory: memory.reserved_bytes)
        yield f"the step does not fit{where}: it needs {peak_text(worst)}"


def step_totals(rank: RankPlan) -> str | None:
    """None where it would only repeat the graphs' headings."""
    if rank.graphs and not rank.steps and all(graph.times == 1 for graph in rank.graphs):
        return None
    totals = rank.totals()
    launches = count(totals.launches, "launch", "launches")
    text = f"{launches}, {count(totals.kernels, 'kernel')} moving {megabytes(totals.bytes)}"
    outside = len(rank.step.eager_launches()) if rank.step else 0
    if not rank.graphs:
        return f"a step: {count(outside, 'launch', 'launches')}, none of them compiled"
    return f"a step: {text}" + f", and {outside} more outside the graphs" * bool(outside)


def access_text(access: Access) -> str:
    if access.index is None:
        return f"{access.mode}s all of it"
    ranges = ", ".join(f"{name} < {length}" for name, length in access.ranges.items())
    return f"{access.mode}s [{access.index}]" + (f" for {ranges}" if ranges else "")


def unavoidable(graphs: Sequence[Graph]) -> str | None:
    found: Counter[str] = Counter()
    for graph in graphs:
        for miss in graph.missed:
            found[miss.category] += 0 if miss.fixable else graph.times
    found = +found
    listed = ", ".join(f"{times} {category}" for category, times in found.most_common())
    return f"unavoidable: {listed}" if found else None


def _totals(rank: RankPlan) -> Iterator[str]:
    yield from filter(None, [step_totals(rank)])
    if time := rank.microseconds():
        yield f"about {time:.0f} microseconds (us) a step in generated kernels; times are estimates"


def _memory(plan: Plan, everything: bool) -> Iterator[str]:
    memories = memories_of(plan.ranks)
    if memories:
        rank = max(memories, key=lambda rank: memories[rank].peak_bytes)
        yield f"memory{f' of rank {rank}' * (plan.world_size > 1)}: {peak_text(memories[rank])}"
        yield from (f"  {x}" for x in held_at_peak(memories[rank], None if everything else 4))
    elif everything and plan.graphs:
        yield from alive_at_peak(max(plan.graphs, key=lambda graph: graph.peak_bytes))


def remarks(plan: Plan, everything: bool = False) -> Iterator[str]:
    if plan.is_profiled:
        yield from plan.notes
        return
    groups = list(rank_groups(plan.ranks).values())
    for ranks in groups:
        rank = next(rank for rank in plan.ranks if rank.rank == ranks[0])
        whose = f"{name_ranks(ranks)}: " * (len(groups) > 1)
        yield from (whose + line for line in _totals(rank))
    yield from (f"graph break: {reason}" for reason in dict.fromkeys(plan.ranks[0].graph_breaks))
    step = plan.ranks[0].step
    if works := works_of(step.eager_and_further()) if step else plan.ranks[0].eager_between_graphs:
        yield f"in eager, {count(sum(work.times for work in works), 'call')}:"
        yield from (f"  {line}" for line in explained(works, None if everything else 6))
    yield from _memory(plan, everything)
    yield from (f"left out of the step: {text}" for text in (step.left_out if step else ()))
    unseen = (text for rank in plan.ranks if rank.step for text in rank.step.unseen)
    yield from (f"not seen: {text}" for text in dict.fromkeys(unseen))
    yield from (f"recompiled because: {reason}" for reason in plan.ranks[0].recompiles)
    if len(plan.ranks) > 1:
        some = " and ".join(str(rank.rank) for rank in plan.ranks)
        which = "all ranks" if len(plan.ranks) == plan.world_size else f"ranks {some}"
        yield f"{which} agree" if plan.ranks_agree else "the ranks' plans differ"
    compiled, eager = plan.ranks[0].compiled_peak_bytes, plan.ranks[0].eager_peak_bytes
    if compiled is not None and eager is not None:
        yield f"peak memory: {megabytes(compiled)} compiled, {megabytes(eager)} in eager"
    if plan.matches_eager is not None:
        yield "results match eager" if plan.matches_eager else "results differ from eager"
    yield from plan.notes
