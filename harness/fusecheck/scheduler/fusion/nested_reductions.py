"""A norm or pointwise op and the group quantisation or rotation after it stay apart.

Defect: a norm or a pointwise op followed by quantisation in groups is two or three kernels, each of
which reads the activations again. So is a norm followed by a rotation, and anything whose scales
are stored transposed.

Cause: Inductor fuses nodes only if their loops already agree, and a kernel has one reduction size.

Fix: cut the nodes' loops until they line up, and make each piece a dimension of one Triton block.
It matches no pattern, so casts and reshapes may be anywhere, and the row count may be dynamic.

Safe because: the nodes' own computations are kept. A result is passed on in registers only where
the reader's index is identical to the writer's, and every reduction finishes within one program.
It is rounded wherever stock would have stored it.

Upstream: pytorch#183542, pytorch#185295, vllm#26682.
"""

from collections.abc import Iterator
from functools import partial

from ..blocks.kernels import Kernels
from ..blocks.program import estimate
from ..blocks.splits import chain_from
from ..compat.nodes import STOCK_NESTED, option, unfused
from ..compat.protocols import Snode
from ..cost.merges import gain
from .draft import Draft, rule


@rule
def merge_consumers(graph: Draft) -> None:
    refused: set[tuple[Snode, ...]] = set()
    while sum(_merge_one(graph, node, refused) for node in graph.candidates()):
        pass
    for node in graph.candidates():
        if type(node).__name__ in STOCK_NESTED:
            graph.merge_if([node], lambda kernels: not kernels.main.loop)


def _merge_one(graph: Draft, node: Snode, refused: set[tuple[Snode, ...]]) -> bool:
    for units in _offers(graph, node):
        parts = graph.in_order(part for unit in units for part in unit)
        if tuple(parts) in refused or not any(part.is_reduction() for part in parts):
            continue
        if graph.merge_if(parts, partial(_gain, units), _forms(parts)):
            return True
        refused.add(tuple(parts))
    return False


def _gain(units: list[list[Snode]], kernels: Kernels) -> float:
    """The gain, or 0 for a mix-order kernel: `mix_order_shapes` sees all of its column sums."""
    return 0 if kernels.main.program.kind == "mix_order" else gain(kernels, units)


def _forms(parts: list[Snode]) -> list[bool]:
    """The values of `with_column_sums` to try.

    A sum that stock splits, or that has few results, may be shared among programs.
    """
    reductions = [node for node in unfused(parts) if node.is_reduction()]
    is_long = any(
        chain_from(x) or estimate(x.group[1][1]) > estimate(x.group[1][0]) for x in reductions
    )
    return [False, True] if is_long and option("triton.mix_order_reduction", True) else [False]


def _offers(graph: Draft, node: Snode) -> Iterator[list[list[Snode]]]:
    """Offer the producer with all its consumers, which saves most traffic, and then with each."""
    producer = graph.with_all_levels(node)
    results = [name for part in producer for name in part.get_buffer_names()]
    consumers = [graph.with_all_levels(x) for x in graph.readers(results) if x not in producer]
    if len(consumers) > 1:
        yield [producer, *consumers]
    for consumer in consumers:
        yield [producer, consumer]
