"""One value, one rounding: a fix keeps each rounding that stock has, and adds none.

Within a kernel, Inductor passes a 16-bit value on in float32, and a product may be contracted into
its user's FMA. Through memory, the value is rounded first. If a fix removed such a trip, two users
of one value could see different numbers, and an equality or an index that holds under stock would
break. So wherever stock passes a value through memory, its reader gets it as if it were loaded.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.codegen.simd_kernel_features import (
    DisableReduction,
    EnableReduction,
    SIMDKernelFeatures,
)
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.scheduler import FusedSchedulerNode
from torch._inductor.virtualized import V

from .compat.protocols import Element, Snode


@dataclass
class _Boundaries:
    """Where stock would have ended a kernel, in the graph that is being compiled."""

    calls: set[str] = field(default_factory=set)
    """Operations that stand for a library call, before which all their ancestors are stored."""
    before: dict[str, set[str]] = field(default_factory=dict)
    """For each operation, the operations that only a fix has let it fuse with."""


def _boundaries() -> _Boundaries:
    found: _Boundaries = vars(V.graph).setdefault("fusecheck_boundaries", _Boundaries())
    return found


def note_call(operation: str) -> None:
    _boundaries().calls.add(operation)


def note_boundary(first: Snode, second: Snode) -> None:
    for name in second.get_operation_names():
        _boundaries().before.setdefault(name, set()).update(first.get_operation_names())


def remember_kernel(node: Snode) -> None:
    """Call this before an unfused node leaves the kernel that stock has put it in."""
    vars(node)["fusecheck_kernel"] = _stocks_kernel(node)


def is_stored_between(producer: Snode, consumer: Snode) -> bool:
    """Whether under stock one unfused node would load the other's result from memory."""
    kernel = _stocks_kernel(producer)
    if kernel is not _stocks_kernel(consumer) or _is_across_boundary(producer, consumer):
        return True
    loops = _loops_of(kernel)
    return (
        producer in loops and not producer.is_reduction() and loops[producer] != loops.get(consumer)
    )


def settled(ops: Any, value: Element, stored_as: torch.dtype) -> Element:
    """`value` as a store and a load would leave it. `ops` is a handler of Inductor's."""
    if stored_as in (torch.float16, torch.bfloat16):
        return ops.to_dtype(ops.to_dtype(value, stored_as, use_compute_types=False), stored_as)
    if stored_as in (torch.float32, torch.float64):
        # A select keeps a product from being contracted into an FMA.
        return ops.where(ops.ne(value, value), ops.constant(math.nan, stored_as), value)
    return value


def as_if_loaded(value: Element, handler: Any, name: str) -> Element:
    """Round a value that stock would have loaded, but that a fix keeps in one Inductor kernel."""
    kernel = handler.kernel
    if not isinstance(kernel, TritonKernel) or kernel.cse.store_cache.get(name) is not value:
        return value
    buffer, consumer = V.graph.scheduler.name_to_buf.get(name), kernel.current_node
    if buffer is None or consumer is None or not _is_across_boundary(buffer.defining_op, consumer):
        return value
    return settled(V.ops, value, V.graph.get_dtype(name))


def _stocks_kernel(node: Snode) -> Snode:
    return vars(node).get("fusecheck_kernel") or node.scheduler.name_to_fused_node[node.get_name()]


def _is_across_boundary(producer: Snode, consumer: Snode) -> bool:
    found, name, reader = _boundaries(), producer.get_name(), consumer.get_name()
    calls = (x for x in found.calls if x == reader or x in consumer.ancestors)
    nodes = producer.scheduler.name_to_node
    return name in found.before.get(reader, ()) or any(name in nodes[x].ancestors for x in calls)


def _loops_of(kernel: Snode) -> dict[Snode, int]:
    """Which of a looped reduction's passes computes each node. Only memory lasts between them."""
    if "fusecheck_loops" not in vars(kernel):
        loops: dict[Snode, int] = {}
        if type(kernel) is FusedSchedulerNode and kernel.is_reduction() and stock_loops(kernel):
            scheduling, number, is_inside = SIMDScheduling(kernel.scheduler), 0, True
            for step in scheduling.generate_node_schedule(kernel.get_nodes(), *kernel.group[1]):
                if step in (DisableReduction, EnableReduction):
                    number, is_inside = number + 1, step is EnableReduction
                elif is_inside:
                    loops[step] = number
        vars(kernel)["fusecheck_loops"] = loops
    known: dict[Snode, int] = vars(kernel)["fusecheck_loops"]
    return known


def stock_loops(kernel: Snode) -> bool:
    """Whether stock's code for this reduction goes through each row in a loop."""
    features = SIMDKernelFeatures(list(kernel.get_nodes()), *kernel.group[1])
    return not V.choices.should_use_persistent_reduction(features, False)
