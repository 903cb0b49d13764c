"""A norm over short rows takes three times as long as its bytes do if a bias comes first.

Defect: a LayerNorm over 96 channels behind a convolution's bias, as in ConvNeXt and Swin, spends
most of its instructions on exchanging partial sums between warps.

Cause: Triton gives the bias one element for each thread, and then lays out the whole block so.

Fix: a block kernel loads the bias once for each row, so that a few threads hold a row and sum it.

Safe because: the nodes and their results are the same, and only the order of a sum's terms changes.
"""

from functools import partial

from ...blocks.kernels import Kernels
from ...blocks.layouts import broadcast_loads
from ...blocks.node import BlockNode
from ...blocks.program import estimate
from ...compat.protocols import Snode
from ...cost.merges import gain
from ...cost.stock import SHORT_ROW
from ..draft import Draft, late_rule


@late_rule
def keep_rows_in_warps(graph: Draft) -> None:
    for node in graph.candidates():
        is_stocks = node.is_reduction() and not isinstance(node, BlockNode)
        if is_stocks and estimate(node.group[1][1]) <= SHORT_ROW:
            graph.merge_if([node], partial(_gain, node))


def _gain(node: Snode, kernels: Kernels) -> float:
    return gain(kernels, [[node]]) if broadcast_loads(kernels.main) else 0
