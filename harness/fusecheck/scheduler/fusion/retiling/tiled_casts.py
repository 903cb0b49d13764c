"""A cast computes its row's or its column's scale again for every element.

Defect: float8 training casts each operand of a matmul by rows and by columns. With a scale for each
row, those kernels take several times as long as their bytes do.

Cause: Inductor inlines the scale, a float64 division and perhaps a logarithm, into the kernel that
uses it, and flattens the loops. It also fuses a transposed store into a reduction along rows.

Fix: a block kernel takes a tile of several rows, across which Triton broadcasts what they share.
It applies to any kernel that transposes or repeats a slow function, where the cost model agrees.
A transpose into rows of a few elements, as of images to channels last, gathers and stores vectors.

Safe because: the nodes and their results are the same.
"""

from functools import partial

from ...blocks.kernels import Kernels
from ...blocks.node import BlockNode
from ...compat.protocols import Snode
from ...cost.merges import gain, is_bound_by_bytes
from ..draft import Draft, late_rule


@late_rule
def tile(graph: Draft) -> None:
    for node in graph.candidates():
        if not isinstance(node, BlockNode) and not is_bound_by_bytes(node):
            graph.merge_if([node], partial(_gain, node))


def _gain(node: Snode, kernels: Kernels) -> float:
    tiling, program = kernels.main, kernels.main.program
    is_ours = tiling.is_tile or program.interleaves or (program.reduces_rows and program.transposes)
    return gain(kernels, [[node]]) if is_ours else 0
