"""The time of a collective, by its kind, its size and its group.

Within a node it is fitted to published timings. Across nodes it follows from the links' rates.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence

from ...costs.machine import H100, Machine
from . import matmuls
from .demand import fitted
from .sizes import Sized

_KINDS = {
    "reduce_scatter": re.compile(r"reduce_?scatter"),
    "all_gather": re.compile(r"gather|scatter"),
    "all_to_all": re.compile(r"all_?to_?all"),
    "message": re.compile(r"send|recv|p2p"),
    "broadcast": re.compile(r"broadcast|^reduce_?$"),
    "all_reduce": re.compile(""),
}
_NETWORK_SHARE, _HOP_MICROSECONDS = 0.9, 6.0
"""What a ring reaches of a network's rate, and what each node adds. Neither is measured."""
_COPY_SHARE, _CHUNK_MICROSECONDS = 0.8, 6.0
"""Async TP moves each chunk with a copy engine, and signals it with small kernels."""


def kind_of(op: str) -> str:
    return next(kind for kind, pattern in _KINDS.items() if pattern.search(op.lower()))


def nodes_of(call: Sized, node_size: int) -> Counter[int]:
    """How many of the group's ranks each node has. An unknown group spans one whole node."""
    group = call.launch.group or range(node_size if node_size > 1 else 8)
    return Counter(rank // (node_size if call.launch.group else 8) for rank in group)


def microseconds(call: Sized, machine: Machine, nodes: Counter[int]) -> float:
    kind, ranks = kind_of(call.launch.ops[0]), nodes.total()
    if kind == "all_reduce" and "vllm" in call.launch.name and len(nodes) == 1:
        kind = "vllm_all_reduce"
    return time_of(kind, _whole_buffer(call, kind, ranks), machine, [*nodes.values()])


def time_of(kind: str, size: float, machine: Machine, nodes: Sequence[int]) -> float:
    """A collective's microseconds.

    `size` is the whole buffer's bytes, `nodes` each node's ranks.
    """
    if (ranks := sum(nodes)) == 1:
        return 2 * size / machine.device.bytes_per_microsecond
    if kind in ("message", "broadcast"):  # Both move as much as a gather does to one of its ranks.
        kind, size = "all_gather", size * ranks / (ranks - 1)
    tables = fitted()["collectives"][kind]
    latency, root, linear = tables[min((x for x in tables if int(x) >= max(nodes)), default="8")]
    slower = H100.links["node"] / machine.links["node"]
    within = root * math.sqrt(size) * math.sqrt(slower) + linear * size * slower
    if len(nodes) == 1:
        return float(latency + within)
    rate = _NETWORK_SHARE * machine.bytes_per_microsecond("network")
    if kind == "all_to_all":
        across = size * (1 - min(nodes) / ranks) / rate
    else:  # There is one ring for each of a node's ranks, and each leaves by its own port.
        passes = 2 if kind == "all_reduce" else 1
        across = passes * size * (ranks - 1) / ranks / (rate * min(nodes))
    hops = _HOP_MICROSECONDS * (2 * math.log2(len(nodes)) if kind == "all_reduce" else len(nodes))
    return float(latency + hops + max(across, within * (max(nodes) > 1)))


def _whole_buffer(call: Sized, kind: str, ranks: int) -> float:
    if call.launch.computes or call.launch.wait is not None or not call.launch.size.strip("?"):
        # A graph's launch counts what it reads and what it writes, and may have several results.
        return call.bytes / (1 + (1 / ranks if kind in ("all_gather", "reduce_scatter") else 1))
    return call.elements * min(call.widths) * (ranks if kind == "reduce_scatter" else 1)


def fused_with_matmul(call: Sized, machine: Machine, nodes: Counter[int]) -> tuple[float, float]:
    """The matmuls' time in one of async TP's ops, and the communication that they do not hide."""
    ranks, (left, *others) = nodes.total(), call.operands
    gathers, width = "gather" in call.launch.ops[0], min(call.widths)
    rows, k = max(1, math.prod(left[:-1]) // (1 if gathers else ranks)), left[-1]
    columns = [x[-1] for x in others if len(x) == 2 and x[0] == k] or [k]
    chunk = sum(
        matmuls.demand(
            call.precision, (1, rows, n, k), width * k * (rows + n) + 2 * rows * n, machine
        ).microseconds()
        for n in columns
    )
    sent = rows * (k * width if gathers else columns[0] * max(2, width))
    link = machine.bytes_per_microsecond("node" if len(nodes) == 1 else "network")
    transfer = sent / (_COPY_SHARE * link)
    exposed = (ranks - 1) * max(0, transfer - chunk) + ranks * _CHUNK_MICROSECONDS
    # A gather copies its own shard first, and a scatter sums all ranks' chunks last.
    local = sent * (4 if gathers else ranks + 1) / machine.device.bytes_per_microsecond
    return ranks * chunk, exposed + local
