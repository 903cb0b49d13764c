"""The matmuls of a decode step take up to twice as long as their weights do to load.

Defect: with few tokens, q, k and v are three calls to cuBLAS, each too small to fill the GPU. The
norm before them, and the activation and the residual after them, each take another launch.

Cause: Inductor leaves a matmul to cuBLAS, which fuses with nothing. Its own templates are only
tried under `max-autotune`, one matmul at a time.

Fix: for up to 64 tokens, a block kernel streams each weight once. Matmuls that read one input share
a launch, and take in the kernels before and after them where the cost model expects a gain. If a
weight has too few columns for the GPU, programs share its inner size.

Safe because: the products are added in float32, in a fixed order and without atomics. A value is
rounded wherever stock would have stored it, and no weight is copied.

Limit: it acts on Hopper GPUs, for weights of bf16, fp16 or fp8 with static sides of 256 or more.
"""

import logging
from collections.abc import Iterator, Sequence

from ..blocks.dtypes import Unsupported
from ..blocks.kernels import Kernels
from ..blocks.matmul.calls import operands_of
from ..blocks.matmul.plan import candidates
from ..compat.nodes import unfused
from ..compat.protocols import Snode
from ..cost.merges import best_of
from .draft import Graph, is_candidate, late_rule

log = logging.getLogger("fusecheck.scheduler")

_MOST_SIBLINGS, _FARTHEST, _MOST_NODES = 4, 16, 16
_DOUBT = 0.25
"""Most of either side's time goes to the same weights, so the model's errors largely cancel."""


@late_rule
def generate_matmuls(graph: Graph) -> None:
    for node in graph.nodes:
        if graph.holder[node.get_nodes()[0].get_name()] is node and _input_of(node):
            _merge_around(graph, node)


def _merge_around(graph: Graph, first: Snode) -> None:
    """It takes in one neighbour after another, as long as each adds to the gain."""
    siblings = [x for x in graph.after(first, _FARTHEST) if _input_of(x) == _input_of(first)]
    parts, (most, best) = [first], _best(graph, [first])
    tried = {first}

    def offer(*nodes: Snode) -> None:
        nonlocal parts, most, best
        tried.update(nodes)
        gain, kernels = _best(graph, more := graph.in_order([*parts, *nodes]))
        if gain > most:
            parts, most, best = more, gain, kernels

    if siblings and (whole := siblings[: _MOST_SIBLINGS - 1]):
        offer(*whole)
    for sibling in (x for x in siblings[: _MOST_SIBLINGS - 1] if x not in parts and len(siblings) > 1):
        offer(sibling)
    while neighbour := next((x for x in _neighbours(graph, parts) if x not in tried), None):
        offer(neighbour)
    if best and most > 0:
        graph.merge(parts, best)


def _input_of(node: Snode) -> tuple[str, str] | None:
    """The buffer and the view of it that a matmul of few tokens multiplies."""
    operands = operands_of(node) if node.is_extern() else None
    return (operands["x"].get_name(), str(operands["x"].get_layout())) if operands else None


def _neighbours(graph: Graph, parts: Sequence[Snode]) -> Iterator[Snode]:
    """The kernels that follow the matmuls, and then those whose results only `parts` read."""
    calls = {part.get_name() for part in parts if part.is_extern()}
    results = (x for part in parts if part.is_extern() or calls & part.ancestors for x in part.get_buffer_names())
    yield from (x for x in graph.readers(results) if not x.is_reduction())
    for call in (part for part in parts if part.is_extern()):
        for name in (dep.name for dep in call.read_writes.reads):
            buffer = graph.scheduler.name_to_buf.get(name)
            producer = graph.holder.get(buffer.defining_op.get_name()) if buffer else None
            if producer and is_candidate(producer) and graph.distance(producer, call) <= _FARTHEST:
                yield producer


def _best(graph: Graph, parts: Sequence[Snode]) -> tuple[float, Kernels | None]:
    try:
        if len(nodes := unfused(parts)) > _MOST_NODES or graph.ends_stocks_sum(parts):
            raise Unsupported("too many nodes, or the end of stock's sum")
        if graph.between(parts) is None:
            raise Unsupported("something else must run in between")
        return best_of(candidates(nodes), parts, _DOUBT)
    except Unsupported as obstacle:
        log.debug("%s stay apart: %s", [part.get_name() for part in parts], obstacle)
        return float("-inf"), None
