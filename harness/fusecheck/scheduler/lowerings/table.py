"""The one table through which fixes lower some of a graph's ops in their own way."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from torch._inductor.lowering import lowerings
from torch.fx import Node

from ..compat.protocols import Lowering

Lower = TypeVar("Lower", bound=Callable[..., Any])


def lowers(ops: Collection[object]) -> Callable[[Lower], Lower]:
    """Mark a function as a lowering of `ops`.

    It gets the FX node and the lowered arguments, and returns None to leave the op to others.
    """

    def mark(lower: Lower) -> Lower:
        vars(lower)["ops"] = ops
        return lower

    return mark


def dispatching(
    stock: Callable[..., Any], entries: Iterable[tuple[Collection[object], Callable[..., Any]]]
) -> Callable[..., Any]:
    """A stand-in for `GraphLowering.call_function`.

    The first entry that accepts an op lowers it.
    """
    table: dict[object, list[Callable[..., Any]]] = {}
    for ops, lower in entries:
        for op in ops:
            table.setdefault(op, []).append(lower)

    def call_function(graph: Lowering, target: object, args: Any, kwargs: Any) -> Any:
        node = graph.current_node
        is_own = isinstance(node, Node) and node.target is target
        for lower in table.get(target, ()) if is_own else ():
            if (result := lower(node, *args, **kwargs)) is not None:
                return result
        return stock(graph, target, args, kwargs)

    return call_function


def lowered(op: object, *args: Any, **kwargs: Any) -> Any:
    """Stock's lowering of `op`."""
    return lowerings[op](*args, **kwargs)
