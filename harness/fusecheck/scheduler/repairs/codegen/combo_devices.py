"""Combo kernels fail to compile with ops on the CPU or on several devices.

Defect: with `combo_kernels=True`, a graph that has independent ops on the CPU, or on two devices,
fails to compile.

Cause: nodes are grouped by their depth in the graph alone. The C++ backend has no combo kernels,
and no kernel can span devices.

Fix: build combo kernels per device, and only where the backend has them.

Safe because: it only takes nodes out of groups, and such a node is compiled as it is with the
option off. Nodes that are all on one GPU are grouped as stock groups them.
"""

from torch._inductor.codegen.common import BackendFeature
from torch._inductor.scheduler import ForeachKernelSchedulerNode
from torch._inductor.virtualized import V

from ...compat.protocols import Snode
from ...failures import fired


def levels_by_device(stocks: list[list[Snode]]) -> list[list[Snode]]:
    levels = []
    for level in stocks:
        kernels = ForeachKernelSchedulerNode.combinable_nodes(level)
        devices = dict.fromkeys(node.get_device() for node in kernels)
        if len(devices) < 2 and all(map(_has_combo_kernels, level)):
            levels.append(level)
        else:
            fired(__name__)
            levels += [[x for x in level if x.get_device() == device] for device in devices]
    return levels


def only_supported(nodes: list[Snode]) -> list[Snode]:
    return [node for node in nodes if _has_combo_kernels(node)]


def _has_combo_kernels(node: Snode) -> bool:
    """Whether the node's backend has combo kernels. A call passes, as stock drops it later."""
    device = node.get_device()
    return node.is_extern() or device is None or V.graph.has_feature(device, BackendFeature.FOREACH)
