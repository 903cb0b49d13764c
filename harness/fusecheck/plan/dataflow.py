"""Which ops feed which, and whether they share a launch."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from .model import Graph, Op


def plain_name(name: str) -> str:
    """`aten._fused_rms_norm.default` -> `rms_norm`, so that a test can use the name users know."""
    name = re.sub(r"^(torch\.ops\.)?(aten|prims)(\.|::)|\.(default|Tensor|Scalar|dim)$", "", name)
    return re.sub(r"^(native|fused)_", "", name.strip("_"))


def answers_to(op: Op, name: str) -> bool:
    return plain_name(name) in map(plain_name, op.names)


@dataclass(frozen=True)
class Feed:
    """A launch that computes a consumer, and a launch that computes a producer feeding it."""

    producer_launch: int
    consumer_launch: int
    producer: int
    consumer: int

    @property
    def fused(self) -> bool:
        return self.producer_launch == self.consumer_launch


def feeds(graph: Graph, producer: str, consumer: str) -> Iterator[Feed]:
    """Every `producer` whose result reaches a `consumer`, directly or not.

    One layer's norm reaches the next layer's quantisation too, but nobody means that pair. So a
    pair is left out when both a call and another `producer` or `consumer` lie between the two.
    """
    launches_of: dict[int, list[int]] = {}
    for position, launch in enumerate(graph.launches):
        for computed in launch.computes:
            launches_of.setdefault(computed, []).append(position)
    producers = {i for i, op in enumerate(graph.dataflow) if answers_to(op, producer)}
    consumers = {i for i, op in enumerate(graph.dataflow) if answers_to(op, consumer)}
    calls = {op for launch in graph.launches if not launch.is_kernel for op in launch.computes}
    # A matmul parts two layers even where a kernel computes it.
    matmuls = "mm", "addmm", "scaled_mm"
    calls |= {i for i, op in enumerate(graph.dataflow) if any(answers_to(op, x) for x in matmuls)}

    # For each op, as bit sets: the producers behind it, behind a call, behind another such op.
    reach: list[tuple[int, int, int]] = []
    for position, op in enumerate(graph.dataflow):
        behind = past_call = past_peer = 0
        for source in op.inputs:
            earlier, earlier_past_call, earlier_past_peer = reach[source]
            behind |= earlier | ((source in producers) << source)
            past_call |= earlier if source in calls else earlier_past_call
            is_peer = source in producers or source in consumers
            past_peer |= earlier if is_peer else earlier_past_peer
        reach.append((behind, past_call, past_peer))
        if position not in consumers:
            continue
        for source in _members(behind & ~(past_call & past_peer)):
            for at in launches_of[position]:
                homes = launches_of[source]
                yield Feed(at if at in homes else homes[0], at, source, position)


def _members(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest
