"""A rank's step as the host issues it: every launch with its price, its stream and its waits."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from ..launch import NO_KERNEL, REPLAYED, Launch
from ..model import Graph, RankPlan
from ..step import Event, Step
from . import host
from .launches import NO_SIZES, Price

PriceOf = Callable[[Launch, Mapping[str, int], Mapping[str, int]], Price]


@dataclass(slots=True)
class Queued:
    launch: Launch
    price: Price
    stream: Hashable
    host: float
    """The host's microseconds since it issued the launch before."""
    is_replayed: bool
    waits: list[int] = field(default_factory=list)
    """The positions of the earlier launches on other streams that this one waits for."""
    graph: int | None = None


def queue_of(
    rank: RankPlan, step: Step, price_of: PriceOf, constants: host.Constants
) -> list[Queued]:
    waits: dict[int, list[int]] = {}
    for later, earlier in step.waits:
        waits.setdefault(later, []).append(earlier)
    expanded = [_expand(rank, event, price_of, constants) for event in step.events]
    queue, ends = list[Queued](), list[list[int]]()
    # The next launch on a stream waits for what the event before it left unfinished.
    unfinished: dict[int, list[int]] = {}
    between, idle_host = step.host_ops * constants["host op"] / max(1, len(step.order)), 0.0
    for position, number in enumerate(step.order):
        (launches, in_flight, own_host), start = expanded[number], len(queue)
        stream = step.events[number].stream
        awaited = unfinished.pop(stream, [])
        awaited += (x for at in waits.get(position, ()) if 0 <= at < position for x in ends[at])
        idle_host += between + own_host
        for x in launches:
            inner = [start + at for at in x.waits]
            queue.append(Queued(x.launch, x.price, x.stream, x.host, x.is_replayed, inner, x.graph))
            if awaited:
                inner += awaited
                awaited = [] if x.stream == stream else awaited
        if launches:
            starts_replay = launches[0].is_replayed and not (start and queue[start - 1].is_replayed)
            idle_host += constants["replay"] * (starts_replay and not own_host)
            queue[start].host, idle_host = queue[start].host + idle_host, 0
        unfinished[stream] = awaited + [start + at for at in in_flight]
        ends.append(unfinished[stream] + [len(queue) - 1] * bool(launches))
    if queue:
        queue[0].host += idle_host
    for x in queue:
        graph = None if x.graph is None else rank.graphs[x.graph]
        if host.starts_backward(x.launch, graph):
            x.host += constants["backward"] * (
                not x.is_replayed or bool(graph and graph.cuda_graphs)
            )
            break
    return queue


def _expand(
    rank: RankPlan, event: Event, price_of: PriceOf, constants: host.Constants
) -> tuple[list[Queued], list[int], float]:
    """An event's launches, those that it leaves in flight, and the host's time before them."""
    if event.graph is not None:
        graph = rank.graphs[event.graph]
        own = 0 if event.is_replayed else host.for_graph(graph, constants)
        return *_run(graph, event, price_of, constants), own
    assert event.launch
    launch, price = event.launch, price_of(event.launch, NO_SIZES, NO_SIZES)
    # NCCL gives each pair of ranks a stream, so that a receive does not hold up a send.
    stream = event.stream if launch.peer is None else f"{launch.ops[0]} {launch.peer}"
    is_replayed = REPLAYED in launch.traits
    time = constants["replayed"] if is_replayed else host.for_launch(launch, price, constants)
    return [Queued(launch, price, stream, time, is_replayed)], [], 0


def _run(
    graph: Graph, event: Event, price_of: PriceOf, constants: host.Constants
) -> tuple[list[Queued], list[int]]:
    launches: list[Queued] = []
    due: dict[int, list[int]] = {}
    awaited, latest, is_replayed = list[int](), list[int](), bool(graph.cuda_graphs)
    is_replayed |= event.is_replayed
    if graph.copied_bytes:
        copy = Launch(
            "eager", ["_foreach_copy_"], 2 * graph.copied_bytes, str(graph.copied_bytes // 2)
        )
        copy.reason = "CUDA graphs copy the inputs whose addresses may change"
        price, latest = price_of(copy, NO_SIZES, NO_SIZES), [0]
        launches.append(Queued(copy, price, event.stream, 0, False, graph=event.graph))
    for position, launch in enumerate(graph.launches):
        awaited += due.pop(position, ())
        if NO_KERNEL in launch.traits:
            continue
        price = price_of(launch, graph.examples, event.sizes)
        time = constants["replayed"] if is_replayed else host.for_launch(launch, price, constants)
        queued = Queued(launch, price, event.stream, time, is_replayed, awaited, event.graph)
        if launch.wait is not None and launch.wait > position + 1 and not launch.is_matmul:
            queued.stream = "ranks " + " ".join(map(str, (launch.group or ())[:2]))
            queued.waits = [*latest, *awaited]
            due.setdefault(launch.wait, []).append(len(launches))
        else:
            awaited, latest = [], [len(launches)]
        launches.append(queued)
    return launches, [*awaited, *(at for positions in due.values() for at in positions)]
