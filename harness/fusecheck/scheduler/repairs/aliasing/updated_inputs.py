"""A write to a copy of an input, after a custom op has updated it, lands in the input.

Defect: after `op_(x); y = x.clone(); y[rows] = 0`, where `op_` is a custom op and `x` an input, `x`
silently has the zeros too.

Cause: once `op_` is in place, its result is replaced by `x` itself. The closing write of that
result then copies `x` onto itself, but still counts as overwriting it, so `x` seems free for reuse.

Fix: keep a write to a copy of an input out of the input.

Safe because: it only turns that replacement off, as it is in earlier releases, and only in a graph
in which an input's final value is what another op would overwrite.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.fx_passes import reinplace
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from ...failures import fired
from ...fx import viewed

higher_order = torch.ops.higher_order
_REPLACES_RESULTS = "rewire_auto_functionalized_outputs"


def keep_final_values(stock: Callable[..., None], graph: Graph, **options: Any) -> None:
    if options.get(_REPLACES_RESULTS) and (final := _final_values(graph)):
        overwritten = (x for node in graph.nodes for x in tree_leaves(_overwrites(node)))
        options[_REPLACES_RESULTS] = final.isdisjoint(map(viewed, filter(None, overwritten)))
        if not options[_REPLACES_RESULTS]:
            fired(__name__)
    stock(graph, **options)


def _final_values(graph: Graph) -> set[Node]:
    """The results of custom ops that are written back to inputs."""
    updates = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    values = (viewed(x.args[1]) for x in updates if isinstance(x.args[1], Node))
    return {
        value
        for value in values
        if value.target is operator.getitem
        and value.all_input_nodes[0].target is higher_order.auto_functionalized_v2
    }


def _overwrites(node: Node) -> Any:
    """The arguments that the node would write to if it ran in place."""
    if node.target is higher_order.auto_functionalized_v2:
        return node.kwargs["_all_bases"]
    if node.target is higher_order.triton_kernel_wrapper_functional:
        return [node.kwargs["kwargs"][name] for name in node.kwargs["tensors_to_clone"]]
    for known in (reinplace.inplaceable_ops, reinplace.inplaceable_foreach_ops):
        if node.target in known:
            return [node.args[position] for position in known[node.target].mutated_args]
    return []
