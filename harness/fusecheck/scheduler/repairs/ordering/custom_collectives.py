"""A collective overtakes a custom op that communicates.

Defect: an all-reduce is started before a library's own all-gather that precedes it in the program.
Ranks that reorder differently hang, or mix up their data.

Cause: Inductor chains its own collectives, and takes a custom op for a call like any other.

Fix: issue custom ops and collectives in the program's order.

Safe because: it only adds order that the program had. Any custom op may communicate, so among
several ranks all count. If the user has asked for collectives to be moved, only those count whose
names say that they communicate.

Price: the peak memory can rise to eager's.

Upstream: pytorch#189454.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._inductor import config
from torch._inductor.utils import contains_collective
from torch.fx import Graph, Node

from ...compat.protocols import Snode
from ...failures import fired
from .edges import run_after

_COMMUNICATES = re.compile(
    r"all_?(gather|reduce|to_?all)|reduce_?scatter|broadcast|send|recv", re.I
)
_TORCH = re.compile("aten|prims|inductor|quantized|higher_order|fsdp|streams|onednn|mkldnn")


def _may_communicate(op: Any) -> bool:
    is_custom = isinstance(op, torch._ops.OpOverload) and not _TORCH.fullmatch(op.namespace)
    if not is_custom or "wait" in op.name():
        return False
    return not config.reorder_for_compute_comm_overlap or bool(_COMMUNICATES.search(op.name()))


def _has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _op_of(node: Node) -> Any:
    is_wrapped = "auto_functionalized" in getattr(node.target, "__name__", "")
    return node.args[0] if is_wrapped else node.target


def keep_order_in_graph(stock: Callable[[Graph], None], graph: Graph) -> None:
    before = list(graph.nodes)
    stock(graph)
    ours = [node for node in before if _may_communicate(_op_of(node))] if _has_peers() else []
    if any(not _op_of(x).namespace.startswith("_c10d") for x in ours) and ours != sorted(ours):
        fired(__name__)
        for node in before[:-1]:
            if node.op != "placeholder":
                before[-1].prepend(node)


def chain_in_schedule(nodes: list[Snode]) -> list[Snode]:
    last = None
    after_last: set[str] = set()
    for node in nodes if _has_peers() else ():
        follows = any(dep.name in after_last for dep in node.read_writes.reads)
        if contains_collective(node) or _may_communicate(getattr(node.node, "op_overload", None)):
            if last is not None and not follows:
                run_after(node, last)
                if not (contains_collective(node) and contains_collective(last)):
                    fired(__name__)
            last, after_last = node, set(node.get_buffer_names())
        elif follows:
            after_last.update(node.get_buffer_names())
    return nodes
