"""Lowering some of a graph's ops in our own way."""

from collections.abc import Callable, Collection
from typing import Any

from torch._inductor.graph import GraphLowering
from torch._inductor.lowering import lowerings
from torch.fx import Node

from .patches import Patches


def override(patches: Patches, ops: Collection[Any], lower: Callable[..., Any]) -> None:
    """`lower` gets the FX node and the op's lowered arguments. If it returns None, stock's runs."""

    def call_function(
        stock: Callable[..., Any], graph: Any, target: Any, args: Any, kwargs: Any
    ) -> Any:
        node = graph.current_node
        is_ours = isinstance(node, Node) and node.target is target and target in ops
        result = lower(node, *args, **kwargs) if is_ours else None
        return stock(graph, target, args, kwargs) if result is None else result

    patches.wrap(GraphLowering, "call_function", call_function)


def lowered(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Stock's lowering of `op`."""
    return lowerings[op](*args, **kwargs)
