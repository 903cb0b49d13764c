"""Overlap that was lost or gained, and what has ended it."""

from collections import Counter
from collections.abc import Iterator

from ..common.text import count, listed
from .change import OVERLAP, Cause, Change, by_price
from .launch import SYNCS
from .model import Graph
from .step import Event, Step

Place = tuple[Graph, int]


def overlap_in_graph(old: Place, new: Place) -> Iterator[Change]:
    """The change in what one collective overlaps within its graph, if there is one."""
    was, now = (graph.overlapped(at) for graph, at in (old, new))
    hidden = [(sum(x.is_matmul for x in side), bool(side)) for side in (was, now)]
    if hidden[0] != hidden[1]:
        what = listed(dict.fromkeys(op for x in max(was, now, key=len) for op in x.ops))
        is_lost, (before, after) = hidden[1] < hidden[0], (g.launches[at] for g, at in (old, new))
        summary = f"this collective {'lost' if is_lost else 'gained'} overlap with {what}"
        change = by_price(summary, [str(after)], [before], [after], 1 if is_lost else -1)
        change.delays, change.causes = OVERLAP, [_why_awaited(*new)] * is_lost
        change.precedence = int(is_lost)
        yield change


def _why_awaited(graph: Graph, position: int) -> Cause:
    collective = graph.launches[position]
    if collective.wait is None:
        return Cause("because: it is no longer asynchronous")
    for launch in graph.launches[collective.wait :][:1]:
        for op in (graph.dataflow[at] for at in launch.computes):
            if op.source and not set(collective.computes).isdisjoint(op.inputs):
                return Cause("because: this line needs its result sooner", (op.source,))
    return Cause("because: Inductor has put less work between its start and its wait")


def overlaps_in_step(old: Step, new: Step) -> Iterator[Change]:
    was, now = (Counter((_op(x), x.overlapped) for x in step.in_order()) for step in (old, new))
    for op in dict.fromkeys(op for op, _ in now):
        lost = min(was[op, True] - now[op, True], now[op, False] - was[op, False])
        gained = min(now[op, True] - was[op, True], was[op, False] - now[op, False])
        if (times := max(lost, gained)) > 0:
            what = f"{count(times, 'call')} of {op} {'lost' if lost > 0 else 'gained'} overlap"
            change = by_price(what, leaning=1 if lost > 0 else -1)
            change.delays = OVERLAP
            change.causes = [_why_exposed(op, old, new)] if lost > 0 else []
            yield change


def _op(event: Event) -> str:
    return event.launch.ops[0] if event.launch else "a graph"


def _why_exposed(op: str, old: Step, new: Step) -> Cause:
    """Why the first call of `op` that has lost its overlap is now exposed."""
    events = [*new.in_order()]
    olds = [x for x in old.in_order() if _op(x) == op]
    news = [at for at, x in enumerate(events) if _op(x) == op]
    exposed = [at for at in news if not events[at].overlapped]
    lost = [(x, at) for x, at in zip(olds, news, strict=False) if x.overlapped and at in exposed]
    former, at = lost[0] if lost else (events[exposed[0]], exposed[0])
    launch = events[at].launch
    own = (launch.source,) if launch and launch.source else ()
    if former.stream and not events[at].stream:
        return Cause("because: it now runs on the default stream, in turn with the rest", own)
    for later in events[at + 1 :]:
        if not later.launch or later.launch.is_heavy:
            break
        if SYNCS in later.launch.traits and later.launch.source:
            return Cause("because: the host waits for it at this line", (later.launch.source, *own))
    return Cause("because: its stream and the default one now wait for each other", own)
