"""Orders of kernels that hold less memory. They follow the edges of Inductor's own memory pass."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from torch._inductor.virtualized import V

from ...compat.protocols import Snode


def allocating_last(order: Sequence[Snode]) -> list[Snode]:
    """Reorder so that a kernel that frees no more than it allocates waits until it is needed."""
    position, outputs = {x: at for at, x in enumerate(order)}, set(V.graph.get_output_names())
    last_readers = {buffer: node for node in order for buffer in node.mpi_node.pred_buffers}
    done: dict[Snode, None] = {}
    for node in order:
        dying = (x for x in node.mpi_node.pred_buffers if last_readers[x] is node)
        if _frees_more(node, dying, outputs) or not node.mpi_node.succ_nodes:
            needed, waiting = set[Snode](), [node]
            while waiting:
                if (earlier := waiting.pop()) not in done and earlier not in needed:
                    needed.add(earlier)
                    waiting += earlier.mpi_node.pred_nodes
            done |= dict.fromkeys(sorted(needed, key=position.__getitem__))
    return [*done]


def freeing_first(order: Sequence[Snode]) -> list[Snode]:
    """Reorder so that a kernel that frees more than it allocates runs as soon as it can."""
    position, outputs = {x: at for at, x in enumerate(order)}, set(V.graph.get_output_names())
    readers = Counter(buffer for node in order for buffer in node.mpi_node.pred_buffers)
    done: dict[Snode, None] = {}

    def is_due(node: Snode) -> bool:
        dying = (x for x in node.mpi_node.pred_buffers if readers[x] == 1)
        return _frees_more(node, dying, outputs) and done.keys() >= {*node.mpi_node.pred_nodes}

    for next_in_order in order:
        waiting = [next_in_order]
        while waiting:
            if (node := waiting.pop()) in done:
                continue
            done[node], affected = None, set(node.mpi_node.succ_nodes)
            for buffer in node.mpi_node.pred_buffers:
                readers[buffer] -= 1
                if readers[buffer] == 1:
                    affected.update(buffer.mpi_buffer.succ_nodes)
            due = (x for x in affected if x not in done and is_due(x))
            waiting += sorted(due, key=position.__getitem__, reverse=True)
    return [*done]


def _frees_more(node: Snode, dying: Iterable[Any], outputs: set[str]) -> bool:
    freed = sum(x.mpi_buffer.size_free for x in dying if x.get_name() not in outputs)
    return bool(freed > node.mpi_node.size)
