"""A matmul that the program put between a collective and its wait is moved out of there.

Defect: in `pending = all_reduce(x); y = a @ b; wait_tensor(pending)`, the wait comes straight after
the all-reduce, and the matmul no longer hides it.

Cause: a wait is an op like any other. The pass for locality moves each op next to its first user,
and the scheduler orders calls by their memory alone.

Fix: a library call that stands between a collective and its wait in the graph stays there.

Safe because: it only keeps order that the program had. With `reorder_for_compute_comm_overlap`, the
order is left to those passes.

Limit: what the overlap gains was not timed, which takes several GPUs.

Upstream: pytorch#174280.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import config, ir
from torch._inductor.utils import contains_collective, contains_wait
from torch.fx import Graph

from ...compat.protocols import Snode
from ...failures import fired
from .edges import run_after


def keep_order_in_graph(stock: Callable[[Graph], None], graph: Graph) -> None:
    if config.reorder_for_compute_comm_overlap or not _overlaps(graph):
        stock(graph)
    else:
        fired(__name__)


def _overlaps(graph: Graph) -> bool:
    """Whether the program has put a library call between a collective and its wait."""
    if not torch.distributed.is_available():
        return False
    wait = torch.ops._c10d_functional.wait_tensor.default
    for node in graph.find_nodes(op="call_function", target=wait):
        between = node.prev
        while between is not node.args[0] and between.op == "call_function":
            if node.args[0].op == "call_function" and _is_library_call(between.target):
                return True
            between = between.prev
    return False


def _is_library_call(op: Any) -> bool:
    if not isinstance(op, torch._ops.OpOverload) or op.namespace.startswith("_c10d"):
        return False
    is_heavy = any(word in op.name() for word in ("mm", "convolution", "attention"))
    return is_heavy or op.namespace not in ("aten", "prims")


def keep_order_in_schedule(nodes: list[Snode]) -> list[Snode]:
    """Pin each call between its collective and the wait. `nodes` still have the graph's order."""
    started: dict[str, int] = {}
    for at, node in enumerate(() if config.reorder_for_compute_comm_overlap else nodes):
        read = [dep.name for dep in node.read_writes.reads]
        if contains_collective(node):
            mutated = (name for output in node.get_outputs() for name in output.get_mutations())
            started |= dict.fromkeys([*node.get_buffer_names(), *mutated], at)
        elif isinstance(node.node, ir.MultiOutput) and read and read[0] in started:
            started |= dict.fromkeys(node.get_buffer_names(), started[read[0]])
        elif contains_wait(node) and (starts := [started[x] for x in read if x in started]):
            for call in filter(_computes, nodes[max(starts) + 1 : at]):
                fired(__name__)
                run_after(call, nodes[max(starts)])
                run_after(node, call)
    return nodes


def _computes(node: Snode) -> bool:
    is_matmul = node.is_template() or isinstance(node.node, ir.ExternKernelOut)
    return is_matmul or _is_library_call(getattr(node.node, "op_overload", None))
