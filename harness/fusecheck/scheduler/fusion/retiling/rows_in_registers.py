"""A row that would fit in registers is read again after each reduction.

Defect: for rows wider than 1024, a kernel that uses a reduction's result goes through the row once
for each reduction and once more for the output. A norm with a per-token scale reads it three times.

Cause: Inductor decides by a fixed width whether a reduction is persistent, whatever the device.

Fix: keep a row in registers if it fits, so that a norm reads its input once.

Safe because: the nodes and their results are the same, and only the order of a sum's terms changes.
"""

from functools import partial

from torch._inductor.scheduler import FusedSchedulerNode

from ...cost.merges import persistent_is_profitable
from ...rounding import stock_loops
from ..draft import Draft, late_rule


@late_rule
def make_persistent(graph: Draft) -> None:
    for node in graph.candidates():
        if type(node) is FusedSchedulerNode and node.is_reduction() and stock_loops(node):
            graph.merge_if([node], partial(persistent_is_profitable, node=node))
