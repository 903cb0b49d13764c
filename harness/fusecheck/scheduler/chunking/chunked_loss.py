"""A language model's loss holds the logits of all its tokens at once.

Defect: with a vocabulary of 150,000, the logits of 16,384 tokens take 5 GB from the last projection
until its backward. That is often most of a step's memory.

Cause: Inductor runs one op after another on whole tensors. Its own chunking is off by default, and
is for static shapes only.

Fix: the forward takes a few thousand rows at a time. It computes their logits, their part of the
loss and their gradients, and then drops them. The backward only scales those gradients by the
loss's own. No matmul is repeated. It follows the graph's ops, so ignored labels, smoothing, a soft
cap, a z-loss and a sharded vocabulary need no rule of their own.

Safe because: each op in a chunk works on rows alone, and each op of the backward is checked to be
linear in the loss's gradient. The weight's gradient is summed in float32 and rounded once. If the
loss's own gradient is not a power of 2, the scaling rounds once more.

Limit: it acts where it lowers the peak, which takes over twice as many tokens as the hidden size,
and a chunk more. It leaves float16 to stock, whose gradients need the loss's scale to be in range.
It also leaves logits that are returned, sliced, dropped out or indexed by a pair of tensors, and
those that depend on an input that the graph overwrites. A dynamic graph is compiled again if its
tokens become too few.
"""

import logging
import math
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from ..failures import fired
from ..fx import typical
from ..ranges import INT64_MAX
from .builder import Builder
from .chunks import EXCHANGES, Chunks
from .region import PROJECTIONS, Refused, Region, shape_of

log = logging.getLogger("fusecheck.scheduler")

ROWS = 4096
"""The rows of a chunk. With fewer, adding to the weight's gradient would outlast the matmul."""
LEAST_BYTES = 2**28
_LEAST_CHUNKS, _MOST_CHUNKS, _LEAST_WIDENING, _MOST_KEPT = 3, 8, 4, 0.9


def chunk_losses(module: GraphModule) -> None:
    for node in [x for x in module.graph.nodes if x.target in PROJECTIONS]:
        if not node._erased and _may_be_head(node) and not config.cpp_wrapper:
            build = Builder(node)
            try:
                _chunk(Region(node), build)
            except Refused as obstacle:
                log.debug("%s stays whole: %s", node, obstacle)
            finally:
                build.remove_unused()


def _may_be_head(node: Node) -> bool:
    logits = node.meta.get("val")
    if logits is None or not logits.is_cuda or logits.dtype not in (torch.bfloat16, torch.float32):
        return False
    is_static = all(type(size) is int for size in shape_of(node.args[-1]))
    return (
        is_static
        and not free_unbacked_symbols(logits)
        and typical(logits.shape[0]) >= _LEAST_CHUNKS * ROWS
    )


def _chunk(region: Region, build: Builder) -> None:
    tokens, hidden = region.tokens, shape_of(region.head.args[-1])[0]
    count = min(_MOST_CHUNKS, typical(tokens) // ROWS)
    itemsize = region.head.meta["val"].itemsize
    least = _least_tokens(region, hidden, count)
    if typical(tokens) < least:
        raise Refused("chunks would not lower the peak")
    chunks = Chunks(region, build, count)
    if any(node.target in EXCHANGES for node in build.added):
        # The ranks must decide alike, although their shares of the vocabulary may differ.
        if not isinstance(tokens, int):
            raise Refused("ranks may have compiled for different sizes")
    elif (
        region.words < _LEAST_WIDENING * hidden
        or typical(tokens) * region.words * itemsize < LEAST_BYTES
    ):
        raise Refused("the logits are small")
    replacements = chunks.replacements()
    _require(tokens >= max(least, count * ROWS // 2), tokens)
    _swap(region, replacements)
    fired(__name__)


def _least_tokens(region: Region, hidden: int, count: int) -> int:
    """The token count from which chunks lower the peak.

    Memory is counted in rows of logits, so a weight counts as `hidden`.
    """
    transposed = [x for x in region.wide if x.target is torch.ops.aten.permute.default]
    has_gradient = bool(transposed) or sum(x.target in PROJECTIONS for x in region.exits) > 1
    gradient = hidden * has_gradient
    total = gradient * 4 / region.head.meta["val"].itemsize
    # A chunk is in memory twice, unless its gradient overwrites it.
    while_summing = (total - _MOST_KEPT * gradient) / (_MOST_KEPT - 2 / count)
    while_rounding = (total + gradient) / _MOST_KEPT - gradient
    return math.ceil(max(while_summing, while_rounding))


def _require(condition: Any, tokens: Any) -> None:
    if not statically_known_true(condition):
        if statically_known_true(tokens <= INT64_MAX):
            raise Refused("a guard would contradict the range that the user has declared")
        bool(condition)  # Evaluating a symbolic condition adds its guard.


def _swap(region: Region, replacements: dict[Node, Node]) -> None:
    graph = region.head.graph
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    for node in reversed([*graph.nodes]):
        if not node.users and (node in replacements or node in region.wide):
            graph.erase_node(node)
    stable_topological_sort(graph)
    graph.eliminate_dead_code()
