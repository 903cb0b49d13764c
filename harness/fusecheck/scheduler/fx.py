"""Questions about FX graphs that several fixes ask."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq


def is_view(node: Node) -> bool:
    """Whether the result shares the memory of the first argument."""
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and is_view(node.args[0])
    if node.target is torch.ops.aten._unsafe_view.default:
        return True
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def viewed(node: Node) -> Node:
    """The node that owns the memory."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def fakes(arguments: Any) -> Any:
    """`arguments` with each node's fake value in its place."""
    return torch.fx.node.map_arg(arguments, lambda node: node.meta["val"])


def insert_before(place: Node, target: Callable[..., Any], *args: Any, value: Any = None) -> Node:
    """Add a call that is attributed to `place`. Its fake `value` is computed unless given."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(target, args)
    if value is None:
        with V.fake_mode:
            value = target(*fakes(args))
    origin = ("stack_trace", "original_aten", "from_node", "source_fn_stack", "nn_module_stack")
    node.meta.update({key: place.meta[key] for key in origin if key in place.meta}, val=value)
    return node


def same_elements(a: Tensor, b: Tensor) -> bool:
    """Whether two views of one storage are known to be the same view."""
    return (
        a.dtype == b.dtype
        and statically_known_true(sym_eq(a.shape, b.shape))
        and statically_known_true(a.storage_offset() == b.storage_offset())
        and all(
            statically_known_true(size == 1) or statically_known_true(ours == theirs)
            for size, ours, theirs in zip(a.shape, a.stride(), b.stride(), strict=True)
        )
    )
