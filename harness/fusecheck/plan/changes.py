"""What changed between two ranks, whatever was renamed. `verdict.py` then weighs it."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ..common.sequences import align
from ..common.text import count, megabytes
from .blame import Blame
from .change import HOST, Cause, Change, by_price, by_rule
from .eager_changes import eager_changes
from .launch import Launch
from .memory import NOISE, alive_at_peak
from .model import Graph, RankPlan, Totals
from .outline import format_for, in_format, launch_line
from .overlaps import overlap_in_graph, overlaps_in_step
from .pairing import keys_of_equals, pair_up
from .regroupings import ASYNC_TP, detail_changes, regroupings, without
from .step_changes import condition_changes, memory_changes, peak_change


def comparable_totals(*ranks: RankPlan) -> list[Totals]:
    """Each rank's totals: for a step, unless a side does not know how often its graphs ran."""
    return [rank.totals(per_step=are_counted(*ranks)) for rank in comparable(*ranks)]


def comparable(*ranks: RankPlan) -> list[RankPlan]:
    """The ranks, each reduced to the oldest format among them."""
    oldest = min(map(format_for, ranks))
    return [x if format_for(x) == oldest else in_format([x], oldest)[0] for x in ranks]


def are_counted(*ranks: RankPlan) -> bool:
    return all(graph.calls is not None for rank in ranks for graph in rank.graphs)


def changes_between(old: RankPlan, new: RankPlan, exact: bool) -> list[Change]:
    """The changes between two `comparable` ranks. Unless `exact`, only launches' kinds count."""
    blame = Blame(old, new, exact)
    changes = [*eager_changes(old, new, blame), *_compiled_changes(old, new, blame)]
    if old.graphs and not new.graphs:
        changes.append(_of_graphs(by_rule("eager", "nothing is compiled any more"), 4))
    if old.step and new.step:
        changes += (*memory_changes(old.step, new.step), *overlaps_in_step(old.step, new.step))
    # Code that moves into a graph or out of one passes for an edit, unless its lines are known.
    is_recut = any(change.moves_launches for change in changes)
    blame.exact &= not is_recut or bool(blame.old.texts and old.graphs and new.graphs)
    blame.add_lines(changes)
    return changes


def _of_graphs(change: Change, precedence: int, moves_launches: bool = True) -> Change:
    change.reshapes_graphs, change.moves_launches, change.delays = True, moves_launches, HOST
    change.precedence = precedence
    return change


def _compiled_changes(old: RankPlan, new: RankPlan, blame: Blame) -> Iterator[Change]:
    if blame.exact and (more := len(new.graph_breaks) - len(old.graph_breaks)):
        summary = f"graph breaks: {len(old.graph_breaks)} -> {len(new.graph_breaks)}"
        change = _of_graphs(by_price(summary, leaning=more), 3)
        change.causes = blame.breaks()
        yield change
    for phase in dict.fromkeys(graph.phase for graph in (*old.graphs, *new.graphs)):
        olds, news = (
            [g for g in rank.graphs if g.phase == phase and not g.is_outside_steps]
            for rank in (old, new)
        )
        if are_paired := len(olds) == len(news):
            groups = [([a], [b]) for a, b in zip(olds, news, strict=True)]
        else:
            summary = f"{phase} graphs: {len(olds)} -> {len(news)}"
            again = sum(x.recompiled for x in news) - sum(x.recompiled for x in olds)
            if again > 0:
                change = by_rule("recompile", f"a function is compiled again; {summary}")
                change.causes = blame.guards()
                if len(new.graph_breaks) > len(old.graph_breaks):
                    yield _of_graphs(change, 2)  # A frame that a break has cut off is often shared.
                else:
                    yield change
                    news = _without_recompiled(news, min(again, len(news) - len(olds)))
            else:
                leaning = (len(news) - len(olds)) * (not _compiles_more(old, new))
                change = _of_graphs(by_price(summary, leaning=leaning), 2)
                yield _at_start(change, news or olds)
            groups = [(olds, news)]
        for before, after in groups:
            yield from _changes_of_group(old, new, before, after, are_paired, blame)


def _compiles_more(old: RankPlan, new: RankPlan) -> bool:
    """Whether new graphs have taken over work from eager, which is no setback."""
    if not (old.step and new.step) or len(new.graph_breaks) > len(old.graph_breaks):
        return False
    has_less_in_eager = len(new.step.eager_launches()) < len(old.step.eager_launches())
    return has_less_in_eager and len(new.graphs) > len(old.graphs)


def _without_recompiled(graphs: list[Graph], number: int) -> list[Graph]:
    """`graphs` without the last `number` recompiled ones, whose launches are no new work."""
    recompiled = [x for x in graphs if x.recompiled]
    further = set(map(id, recompiled[len(recompiled) - max(0, number) :]))
    return [graph for graph in graphs if id(graph) not in further]


def _changes_of_group(
    old: RankPlan,
    new: RankPlan,
    before: list[Graph],
    after: list[Graph],
    are_paired: bool,
    blame: Blame,
) -> Iterator[Change]:
    paired = are_paired and are_counted(old, new)
    has_steps = all(rank.steps or rank.step for rank in (old, new))
    if paired and has_steps and (more := after[0].times - before[0].times):
        often = f"{count(after[0].times, 'time')} a step, not {before[0].times}"
        change = by_price(f"the {after[0].phase} graph runs {often}", leaning=more)
        yield _at_start(_of_graphs(change, 1, moves_launches=False), after)
    if blame.exact and before and after:
        yield from (_at_start(x, after) for x in condition_changes(before, after))
        if not all(rank.step and rank.step.memory for rank in (old, new)):
            yield from _peak_change(before, after)
    for change in _graph_changes(before, after, blame):
        change.times = max(after[0].times, 1) if paired and (change.before or change.after) else 1
        yield change


def _at_start(change: Change, graphs: Sequence[Graph]) -> Change:
    """A change of whole graphs is placed at their first line."""
    if line := next((op.source for graph in graphs for op in graph.dataflow if op.source), None):
        change.causes.append(Cause("", (line,)))
    return change


def _graph_changes(olds: Sequence[Graph], news: Sequence[Graph], blame: Blame) -> Iterator[Change]:
    old, new = ([x for graph in graphs for x in graph.launches] for graphs in (olds, news))

    def key(launch: Launch) -> tuple[str, ...]:
        return (launch.kind, *launch.ops) if blame.exact else (launch.kind,)

    places = {id(x): (g, at) for g in (*olds, *news) for at, x in enumerate(g.launches)}
    fusions = {sum(x.is_async_tp for x in side) for side in (old, new)}
    was, now = (
        Counter(_collective(x) for x in side if x.kind == "collective") for side in (old, new)
    )
    for op in (op for op in now if was[op] and was[op] != now[op]):
        summary = f"{was[op]} {op} became {now[op]}"
        sides = [[x for x in side if _collective(x) == op] for side in (old, new)]
        moved_before, moved_after = (sum(x.bytes for x in side) for side in sides)
        if now[op] > was[op] and moved_after <= (1 + NOISE) * moved_before:
            change = by_rule("split", summary, [], *sides)
        else:
            change = by_price(summary, [], sides[0], sides[1], now[op] - was[op])
        change.causes, change.topic = (
            blame.misses(sides[0], sides[1]),
            ASYNC_TP * (len(fusions) > 1),
        )
        # The first launch that is new gives the change its place, if no edit does.
        arrivals = {id(x) for x in pair_up(old, new, [launch_line]).come}
        change.after.sort(key=lambda x: id(x) not in arrivals)
        yield change
        yield from detail_changes(sides[0][0], sides[1][0])
        old, new = without(old, sides[0]), without(new, sides[1])
    left = pair_up(old, new, [*keys_of_equals(blame.old, blame.new) * blame.exact, key])
    for a, b in left.pairs if blame.exact else ():
        yield from _launch_changes(a, b)
        if b.kind == "collective":
            yield from overlap_in_graph(places[id(a)], places[id(b)])
    stretches = align([*map(key, old)], [*map(key, new)])
    if moved := len(left.pairs) - sum(x.stop - x.start for same, x, _ in stretches if same):
        yield by_price(f"the order of {count(moved, 'launch', 'launches')} changed")
    yield from regroupings(left, blame)


def _collective(launch: Launch) -> str:
    return "".join(launch.ops[:1]).rstrip("_").removesuffix("_coalesced")


def _peak_change(olds: Sequence[Graph], news: Sequence[Graph]) -> Iterator[Change]:
    """The change in the graphs' peak, for plans that do not tell the whole step's."""
    was, now = (max(graph.peak_bytes for graph in graphs) for graphs in (olds, news))
    alive = alive_at_peak(max(news, key=lambda graph: graph.peak_bytes))
    yield from peak_change(was, now, f"peak memory: {megabytes(was)} -> {megabytes(now)}", alive)


def _launch_changes(old: Launch, new: Launch) -> Iterator[Change]:
    summary = ""
    if abs(new.bytes - old.bytes) > NOISE * old.bytes:
        summary = f"this launch moves {megabytes(new.bytes)}, not {megabytes(old.bytes)}"
    elif old.size != new.size and old.is_kernel:
        summary = f"this launch has the size {new.size}, not {old.size}"
    if summary:
        change = by_price(summary, [str(new)], [old], [new])
        change.topic = summary
        yield change
    yield from detail_changes(old, new)
