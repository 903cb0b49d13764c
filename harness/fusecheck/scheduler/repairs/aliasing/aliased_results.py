"""A result is built in an input's memory, and changes with that input.

Defect: `following = state.slice_scatter(...); state.copy_(following); return following` returns
`state` itself, so that a later write to either changes both. If the function goes on to clear
`state`, the result is silently all zeros.

Cause: a scatter into an input that is updated anyway is made in place. The pass looks for readers
of the input, but not at where the scatter's own result goes.

Fix: give a result memory of its own when Inductor has built it in an input's.

Safe because: it only adds a copy, which the program had, and only once the result is known to lie
in an input. A result that is a view of an input in eager too is left as it is.

Upstream: pytorch#195451, pytorch#198094.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext
from torch._inductor.fx_passes import reinplace
from torch.fx import Graph, Node

from ...failures import fired
from ...fx import insert_before, viewed

aten = torch.ops.aten
_WAIT = torch.ops._c10d_functional.wait_tensor.default


def separate_results(stock: Callable[..., None], graph: Graph, *args: Any, **kwargs: Any) -> None:
    output = graph.output_node()
    if not isinstance(output.args[0], list | tuple) or not _updates(graph):
        stock(graph, *args, **kwargs)
        return
    was_new = [isinstance(x, Node) and _is_new(x) for x in output.args[0]]
    stock(graph, *args, **kwargs)
    updates, results = _updates(graph), list(output.args[0])
    copies: dict[Node, Node] = {}

    def copy_of(value: Node, before: Node) -> Node:
        if value not in copies:
            fired(__name__)
            _hoist_views(value, before)
            copies[value] = insert_before(before, aten.clone.default, value)
        return copies[value]

    roles = _roles(graph, len(results))
    for position, result in enumerate(results):
        if was_new[position] and (owner := _owner(result)).op == "placeholder":
            overwrite = updates.get(owner)
            if roles[position] == "own" or (overwrite and roles[position] != "alias"):
                results[position] = copy_of(result, overwrite or output)
    output.args = (type(output.args[0])(results),)
    for update in updates.values():  # Another input may be given the result, too.
        source = update.args[1]
        overwrite = updates.get(_owner(source)) if isinstance(source, Node) else None
        if overwrite is not None and overwrite < update and _is_new(source):
            update.update_arg(1, copy_of(source, overwrite))


def _updates(graph: Graph) -> dict[Node, Node]:
    """The closing write of each input that the program changes."""
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return {copy.args[0]: copy for copy in copies if copy.args[0].op == "placeholder"}


def _is_new(node: Node) -> bool:
    base = viewed(node)
    return base.op == "call_function" and base.target is not aten.copy_.default


def _owner(node: Node) -> Node:
    """The node whose memory holds `node`, once ops run in place."""
    while True:
        node = viewed(node)
        if _is_in_place(node, reinplace.inplaceable_ops) or node.target is _WAIT:
            node = node.args[0]
        elif node.target is operator.getitem and _is_in_place(
            node.args[0], reinplace.inplaceable_foreach_ops
        ):
            node = node.args[0].args[0][node.args[1]]
        else:
            return node


def _is_in_place(node: Node, table: Any) -> bool:
    return any(node.target == op.inplace_op for op in table.values())


def _hoist_views(value: Node, before: Node) -> None:
    """Move the views that lead to `value` ahead of `before`, which may be an input's update."""
    if before < value:
        for operand in value.all_input_nodes:
            _hoist_views(operand, before)
        before.prepend(value)


def _roles(graph: Graph, count: int) -> list[str | None]:
    """The role of each output: `own` if it is new in eager, `alias` if it views an input.

    Outputs that are not the user's have None.
    """
    roles: list[str | None] = [None] * count
    context = TracingContext.try_get()
    metadata = context.fw_metadata if context else None
    is_backward = any("tangent" in x.name for x in graph.find_nodes(op="placeholder"))
    if (
        metadata is None
        or is_backward
        or graph.output_node().meta.get("user_visible_output_idxs") is None
    ):
        return roles
    first = metadata.num_mutated_inp_runtime_indices
    for position, info in enumerate(metadata.output_info, first):
        if position < count:
            is_alias = info.output_type in (OutputType.alias_of_input, OutputType.is_input)
            roles[position] = "alias" if is_alias else "own"
    return roles
