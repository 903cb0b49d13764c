"""A row that would fit in registers is read again after each reduction.

Defect: for rows wider than 1024, a kernel that uses a reduction's result goes through the row once
for each reduction and once more for the output. A norm with a per-token scale reads it three times.

Cause: Inductor decides by a fixed width whether a reduction is persistent, whatever the device.

Fix: keep a row in registers if it fits, so that a norm reads its input once.

Safe because: the nodes and their results are the same, and only the order of a sum's terms changes.
"""

from functools import partial
from typing import Any

from torch._inductor.codegen.simd_kernel_features import SIMDKernelFeatures
from torch._inductor.scheduler import FusedSchedulerNode
from torch._inductor.virtualized import V

from ..blocks.rules import Graph, add_late_rule
from ..cost.merges import persistent_is_profitable
from ..patches import Patches


def install(patches: Patches) -> None:
    add_late_rule(patches, _make_persistent)


def _make_persistent(graph: Graph) -> None:
    for node in graph.candidates():
        if type(node) is FusedSchedulerNode and node.is_reduction() and _stock_would_loop(node):
            graph.merge_if([node], partial(persistent_is_profitable, node=node))


def _stock_would_loop(node: Any) -> bool:
    features = SIMDKernelFeatures(list(node.get_nodes()), *node.group[1])
    return not V.choices.should_use_persistent_reduction(features, False)
