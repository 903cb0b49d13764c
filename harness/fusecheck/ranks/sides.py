"""Choosing a side of each graph that branches on its number of tokens.

The recorder lists both sides as graphs. A Plan has the one that its step runs, so that it can be
set beside a plan of stock's, which has one graph there.
"""

from ..plan import Graph, RankPlan


def keep_sides_of_the_step(rank: RankPlan) -> None:
    """A server keeps the idle sides apart, since its steps of other sizes run them."""
    graphs = [*rank.graphs]
    if not (pairs := _pairs(graphs)):
        return
    in_step = {at for at, graph in enumerate(graphs) if graph.calls}
    if rank.step:
        in_step = {event.graph for event in rank.step.events if event.graph is not None}
    order, idle, stand_ins = [*range(len(graphs))], [], {}
    for first, other in pairs.items():
        if first in in_step and other in in_step:
            continue
        kept, dropped = (other, first) if other in in_step else (first, other)
        graphs[kept].calls = max(graphs[kept].times, graphs[dropped].times)
        graphs[kept].is_outside_steps &= graphs[dropped].is_outside_steps
        order.remove(other)
        order[order.index(first)], stand_ins[dropped] = kept, kept
        idle.append(dropped)
    positions = {old: new for new, old in enumerate([*order, *idle])}
    steps = [rank.step, *(rank.server.batches if rank.server else ())]
    for event in {id(x): x for step in steps if step for x in step.events}.values():
        event.graph = None if event.graph is None else positions[event.graph]
    for work in rank.eager or ():
        work.after = positions.get(stand_ins.get(work.after, work.after), work.after)
    rank.graphs = [graphs[at] for at in order]
    if rank.server:
        rank.server.other_sides = [graphs[at] for at in idle]


def _pairs(graphs: list[Graph]) -> dict[int, int]:
    """The position of each later side, by that of the first. Both have the same code."""
    pairs: dict[int, int] = {}
    for at, graph in enumerate(graphs):
        if graph.is_other_side:
            alike = (n for n, x in enumerate(graphs) if x.code == graph.code)
            free = (n for n in alike if n not in pairs and not graphs[n].is_other_side)
            if (first := next(free, None)) is not None:
                pairs[first] = at
    return pairs
