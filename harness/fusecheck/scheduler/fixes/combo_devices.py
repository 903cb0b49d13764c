"""Combo kernels fail to compile with ops on the CPU or on several devices.

Defect: with `combo_kernels=True`, a graph that has independent ops on the CPU, or on two devices,
fails to compile.

Cause: nodes are grouped by their depth in the graph alone. The C++ backend has no combo kernels,
and no kernel can span devices.

Fix: build combo kernels per device, and only where the backend has them.

Safe because: it only takes nodes out of groups, and such a node is compiled as it is with the
option off. Nodes that are all on one GPU are grouped as stock groups them.
"""

from collections.abc import Callable
from typing import Any

from torch._inductor.codegen.common import BackendFeature
from torch._inductor.scheduler import ForeachKernelSchedulerNode, Scheduler
from torch._inductor.virtualized import V

from ..patches import Patches


def install(patches: Patches) -> None:
    patches.wrap(Scheduler, "_topological_sort_nodes", _levels_by_device)
    patches.wrap(ForeachKernelSchedulerNode, "combinable_nodes", _supported)


def _levels_by_device(stock: Callable[..., list[list[Any]]], scheduler: Any) -> list[list[Any]]:
    levels = []
    for level in stock(scheduler):
        kernels = ForeachKernelSchedulerNode.combinable_nodes(level)
        devices = dict.fromkeys(node.get_device() for node in kernels)
        if len(devices) < 2 and all(map(_has_combo_kernels, level)):
            levels.append(level)
        else:
            levels += [[x for x in level if x.get_device() == device] for device in devices]
    return levels


def _supported(stock: Callable[..., list[Any]], cls: type, nodes: list[Any]) -> list[Any]:
    return [node for node in stock(cls, nodes) if _has_combo_kernels(node)]


def _has_combo_kernels(node: Any) -> bool:
    """A call has no backend to object; stock leaves it out later."""
    device = node.get_device()
    return node.is_extern() or device is None or V.graph.has_feature(device, BackendFeature.FOREACH)
