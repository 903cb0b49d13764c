"""A dead buffer is kept for reuse, and so adds to the peak.

Defect: the widest activation of one layer waits to be reused by the next layer. It then stays
allocated through the attention between them, which can raise the peak by half.

Cause: Inductor keeps a buffer if that seems to stay under the graph's peak. But it overestimates
the peak, since it counts results that never leave registers or that overwrite an input.

Fix: decide by an estimate without those results, and free the buffer if it would raise that peak.

Safe because: only an allocation and a free are added. Inductor's choice stands unless it costs over
a hundredth of the peak, and over 1 MiB.
"""

import operator
from typing import Any
from weakref import WeakKeyDictionary

from torch._inductor import memory
from torch._inductor.codegen.segmented_tree import SegmentedTree
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from ...failures import fired
from ...fx import NOT_WORTH_A_LAUNCH
from .held_bytes import HeldBytes

_TOLERATED = 0.01
_ledgers: WeakKeyDictionary[Any, tuple[float, Any]] = WeakKeyDictionary()
"""For each scheduler, the bytes that we allow, and those held at each kernel."""


def unless_it_raises_the_peak(reuses: bool, allocation: Any, free: Any, size: int) -> bool:
    idle = free.scheduler_node_index + 1, allocation.scheduler_node_index - 1
    scheduler = V.graph.scheduler
    # The lines of a subgraph count the kernels of another scheduler.
    is_ours = allocation.node.get_name() in scheduler.name_to_buf
    if not (reuses and is_ours) or idle[0] > idle[1] or getattr(allocation, "comm_buffer", False):
        return reuses
    if scheduler not in _ledgers:
        _ledgers[scheduler] = _ledger()
    allowed, held = _ledgers[scheduler]
    if held.summarize_range(*idle) + size > allowed:
        fired(__name__)
        return False
    held.update_range(*idle, size)
    return True


def _ledger() -> tuple[float, Any]:
    graph, nodes = V.graph, V.graph.scheduler.nodes
    inputs = memory.get_freeable_input_buf(nodes, OrderedSet(graph.graph_inputs))
    _, estimates = memory.estimate_peak_memory(nodes, inputs, OrderedSet(graph.get_output_names()))
    held = HeldBytes(nodes).corrected(nodes, estimates)
    allowed = max(held) + max(_TOLERATED * max(held), NOT_WORTH_A_LAUNCH)
    return allowed, SegmentedTree(held, operator.add, max, 0)
