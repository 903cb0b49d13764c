"""A norm's backward reads its inputs twice unless it has many more rows than columns.

Defect: the backward of a norm reads its inputs twice unless it has at least 4096 rows and (before
2.16) twice as many rows as columns, which a sequence shard never has. Where Inductor does fuse the
two, it leaves thousands of rows of partial sums to an eager sum and a cast.

Cause: stock gives each program a fixed number of rows, so few rows mean few programs, and many rows
a large table.

Fix: one to a few programs for each SM take rows in a grid-stride loop, and load them ahead. So a
row reduction and a column reduction of one tensor take one pass, whatever its shape.

Safe because: each program adds up its own rows in float32, and a second kernel adds up the
programs, in a fixed order. There are no atomics, and no guards on the row count.

Limit: it obeys `triton.mix_order_reduction=False`, and ignores stock's split size.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch._inductor import scheduler

from ..blocks.dtypes import Unsupported
from ..blocks.kernels import Kernels, is_column_sum, plan
from ..blocks.node import BlockNode
from ..blocks.render import draft
from ..blocks.splits import chain_from
from ..blocks.trace import nests_of
from ..compat.nodes import STOCK_MIX_ORDER, option, unfused
from ..compat.protocols import Snode
from ..cost.merges import gain
from .draft import Draft, is_allowed, is_candidate, rule

_FARTHEST = 64
"""Merging nodes that are further apart would keep their buffers alive for long."""
_WIDE_ROW = 2048


def unless_ours(stock: Callable[..., bool], cls: Any, first: Snode, second: Snode) -> bool:
    """Keep stock from a pair that we will take. Even its refusals add guards on the row count."""
    pair = first, second
    if not all(is_candidate(node) and node.is_reduction() for node in pair):
        return stock(cls, *pair)
    known = vars(first).setdefault("fusecheck_partners", {})
    if second not in known:
        known[second] = cls.has_mix_reduction_orders(*pair) and _would_merge(*pair)
    return not known[second] and stock(cls, *pair)


def _would_merge(*pair: Snode) -> bool:
    units = []
    for node in pair:
        chains = filter(None, map(chain_from, node.get_nodes()))
        units.append([node, *(level for _, chain in chains for level in chain[1:])])
    nodes, owner = unfused(part for unit in units for part in unit), pair[0].scheduler
    if not is_allowed(owner) or _feeds_atomics(nodes):
        return False
    try:
        kernels = plan(nodes, with_column_sums=True)
        pays = _beats_stocks_form(kernels) and gain(kernels, units) > 0
        return pays and bool(draft(BlockNode(owner, nodes, kernels)))
    except Unsupported:
        return False


def _feeds_atomics(nodes: list[Snode]) -> bool:
    """Whether the nodes lead to an atomic write through fusible nodes.

    Stock would fuse that write with the rows, and no block kernel could then take them.
    """
    seen, waiting = set(nodes), list(nodes)
    while waiting:
        node = waiting.pop()
        if any(getattr(write, "mode", None) for write in node.read_writes.writes):
            return True
        users = {user.node for buffer in node.get_outputs() for user in buffer.users} - seen
        fusible = [x for x in users if isinstance(x, scheduler.SchedulerNode)]
        seen.update(fusible)
        waiting += fusible if len(seen) < _FARTHEST else ()
    return False


def _beats_stocks_form(kernels: Kernels) -> bool:
    """Whether we beat stock. Over wide rows, our one program per SM cannot hide expensive ops."""
    program = kernels.main.program
    return not program.transposes and (program.is_cheap or kernels.main.block <= _WIDE_ROW)


@rule
def merge_column_sums(graph: Draft) -> None:
    if not option("triton.mix_order_reduction", True):
        return
    reductions = [node for node in graph.candidates() if node.is_reduction()]
    users: dict[str, list[str]] = defaultdict(list)
    for node in reductions:
        for name in node.used_buffer_names():
            users[name].append(node.get_nodes()[0].get_name())
    holder = graph.holder
    for node in graph.candidates():
        if not node.is_reduction() or not (inputs := _summed_inputs(graph, node)):
            continue
        sums = graph.with_all_levels(node)
        if type(node).__name__ == STOCK_MIX_ORDER:
            graph.merge_if(sums, _beats_stocks_form, with_column_sums=[True])
            continue
        for other in graph.in_order(holder[name] for buffer in inputs for name in users[buffer]):
            if other in sums or graph.distance(node, other) > _FARTHEST:
                continue
            rows = graph.with_all_levels(other)
            parts = graph.in_order([*rows, *sums])
            if graph.merge_if(parts, partial(gain, units=[rows, sums]), with_column_sums=[True]):
                break


def _summed_inputs(graph: Draft, node: Snode) -> list[str]:
    """The buffers of which the node sums whole columns."""
    nodes = [x for part in graph.with_all_levels(node) for x in part.get_nodes()]
    try:
        sums = [nest for nest in nests_of(nodes) if is_column_sum(nest)]
    except Unsupported:
        return []
    return [x.buffer for nest in sums for x in nest.loads if len(x.axes) == len(nest.sizes)]
