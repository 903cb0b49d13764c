"""Remembering what a reduction was before Inductor split it into a chain of kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch._inductor import ir
from torch._inductor.virtualized import V

from ...common.patches import arguments_of
from ..compat.protocols import Snode


@dataclass(eq=False)
class Split:
    inner_fn: Callable[..., Any]
    reduction_ranges: list[Any]
    first: Any
    """The buffer of the chain's first level."""
    last: Any
    """The loops of the chain's last level, which get a buffer later."""


def remember(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    known = len(V.graph.operations)
    result = stock(*args, **kwargs)
    levels, last = V.graph.operations[known:], getattr(getattr(result, "data", None), "data", None)
    # A last level of a few terms is unrolled, and may be inlined into its consumers.
    if levels and type(last) is ir.Reduction:
        given = arguments_of(stock, args, kwargs)
        splits = vars(V.graph).setdefault("fusecheck_splits", {})
        first = levels[0]
        splits[first.get_name()] = Split(given["inner_fn"], given["reduction_ranges"], first, last)
    return result


def chain_from(node: Snode) -> tuple[Split, list[Snode]] | None:
    """If `node` is the first level of a split reduction, the split and the nodes of all levels."""
    splits = vars(V.graph).get("fusecheck_splits", {})
    split = splits.get(node.node.get_name())
    if split is None:
        return None
    chain = [node]
    while chain[-1].node.data is not split.last:
        users = {user.node for user in chain[-1].get_outputs()[0].users if not user.is_weak}
        if len(users) != 1 or not isinstance(
            getattr(next(iter(users)), "node", 0), ir.ComputedBuffer
        ):
            return None
        chain.extend(users)
    return split, chain
