"""A rotation computes each of its sines and cosines again for every head.

Defect: a rotary embedding whose angles are computed in the graph takes three times as long as its
bytes do, with or without a norm in front.

Cause: Inductor inlines `cos` and `sin` into the kernel that uses them, and flattens its loops. The
kernel then cannot see that the heads share them.

Fix: give the heads a dimension of their own in a block kernel, along which Triton broadcasts.

Safe because: the nodes and their results are the same.
"""

from functools import partial

from ...blocks.dtypes import TRIGONOMETRY
from ...blocks.kernels import Kernels
from ...blocks.node import BlockNode
from ...compat.protocols import Snode
from ...cost.merges import gain
from ..draft import Draft, late_rule


@late_rule
def share_functions(graph: Draft) -> None:
    for node in graph.candidates():
        counts = (part._body.op_counts for part in node.get_nodes())
        if not isinstance(node, BlockNode) and any(x[op] for x in counts for op in TRIGONOMETRY):
            graph.merge_if([node], partial(_gain, node))


def _gain(node: Snode, kernels: Kernels) -> float:
    return 0 if kernels.main.program.repeating_axis is None else gain(kernels, [[node]])
