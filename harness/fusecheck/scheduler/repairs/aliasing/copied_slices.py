"""A mutating custom op gets a copy of a tensor's start, not of the slice that was cloned.

Defect: `op_(x[5:6].clone())` silently gets a copy of `x[0:1]`.

Cause: the copy is removed as a no-op, since sizes and strides are equal. But the op has recorded
where its argument lies in the copy's storage, and now applies that offset to the storage of `x`.

Fix: keep the copy of a slice that a mutating custom op receives.

Safe because: it only keeps a copy that the program makes, and only where the offsets differ.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.fx_passes import post_grad
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...failures import fired


def keep_copies(stock: Callable[..., None], graph: Graph) -> None:
    mutating = torch.ops.higher_order.auto_functionalized_v2
    bases = (
        base
        for node in graph.find_nodes(op="call_function", target=mutating)
        for base in node.kwargs["_all_bases"]
    )
    kept = {base: base.target for base in bases if _would_move(base)}
    for base in kept:
        fired(__name__)
        base.target = _not_a_noop
    try:
        stock(graph)
    finally:
        for base, target in kept.items():
            base.target = target


def _would_move(base: Node) -> bool:
    """Whether removing no-ops could replace `base` by a tensor at another storage offset."""
    node, offset = base, base.meta["val"].storage_offset()
    while node.target in post_grad.noop_registry:
        node = _replacement(node)
        value = node.meta.get("val") if isinstance(node, Node) else None
        if not isinstance(value, torch.Tensor):
            return False
        if not statically_known_true(value.storage_offset() == offset):
            return True
    return False


def _replacement(node: Node) -> Any:
    """What would stand in for a node that turns out to be a no-op."""
    source = post_grad.noop_registry[node.target][1]
    if isinstance(source, int):
        return node.args[source]
    takes_node = "node" in inspect.signature(source).parameters  # This form exists from 2.15.
    return source(node if takes_node else node.args)


def _not_a_noop(*args: Any, **kwargs: Any) -> None:
    raise AssertionError("this only hides a node from one pass, and is never run")
