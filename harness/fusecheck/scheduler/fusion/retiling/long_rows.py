"""A loss or a softmax over a vocabulary takes nearly twice as long as its bytes do.

Defect: over rows that are too wide for registers, a softmax with a temperature makes three passes,
and two losses over the same logits make one each. Rows such as GPT-2's 50257 logits are loaded one
element at a time.

Cause: Inductor's online softmax is a pattern that a scale breaks, and costs two exponentials for
each element. Triton can use vectors only if it knows that each row begins on 16 bytes.

Fix: a block kernel finds a maximum and the sums of exponentials about it in one pass. It loops
over a row's whole cache lines, and takes the two ends in one small step. A second pass runs
backwards, so that it begins with what is still in L2.

Safe because: the nodes and their results are the same, up to the order and the rounding of a sum's
terms. Rows with infinities or NaN give what eager gives.

Limit: by torch 2.14, Inductor adds a test for infinities to a softmax with a temperature. That
softmax stays stock's.
"""

from functools import partial

from ...blocks.kernels import Kernels
from ...blocks.node import BlockNode
from ...blocks.program import estimate
from ...compat.protocols import Snode
from ...cost.merges import gain
from ..draft import Draft, late_rule

_SHORTEST = 8192
"""Shorter rows fit in registers, aligned or not."""


@late_rule
def loop_over_rows(graph: Draft) -> None:
    for node in graph.candidates():
        is_stocks = node.is_reduction() and not isinstance(node, BlockNode)
        if is_stocks and estimate(node.group[1][1]) > _SHORTEST:
            graph.merge_if([node], partial(_gain, node))


def _gain(node: Snode, kernels: Kernels) -> float:
    return gain(kernels, [[node]]) if kernels.main.is_long_row else 0
