"""A custom op that writes two parts of one allocation gets the second from the wrong place.

Defect: when keys and values are views of one pool, an op that updates both silently fills the
values with whatever follows them, and copies them out and back at every call. An op that writes
slices of such a view gets the wrong rows, or none.

Cause: of a call's arguments that share a storage, only the first is written in place. The others
are copied through `as_strided`, whose offset counts from the storage's start, but which Inductor
counts from the input's. A slice's start is miscounted in the same way.

Fix: write inputs that lie apart in place, and count an input's offset once in the views that torch
makes for the call.

Safe because: eager passes the same memory. It is done only for inputs that the program updates, and
whose old values nothing reads afterwards.

Limit: a program's own `as_strided` stays stock's, since nothing guards on an input's offset.

Upstream: vllm-omni#6463.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._inductor.fx_utils import get_node_storage
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...compat.protocols import Box
from ...failures import fired
from ...fx import are_apart, is_view, viewed
from ...lowerings.table import lowered, lowers

aten = torch.ops.aten
_COPIED = "only_clone_these_tensors"
_MADE_FOR_A_CALL = "fusecheck_made_for_a_call"


def unless_offset(found: object, base: torch.Tensor) -> object:
    """Refuse a slice of a base that has an offset. torch then describes the view by strides."""
    if found is None or statically_known_true(base.storage_offset() == 0):
        return found
    fired(__name__)
    return None


def add_offsets_to_key(
    _: None, details: object, module: GraphModule | None, inputs: Sequence[object]
) -> None:
    """Add the inputs' offsets to the cache key, since a call's views now depend on them."""
    op = torch.ops.higher_order.auto_functionalized_v2
    graphs = [x.graph for x in module.modules() if isinstance(x, GraphModule)] if module else []
    if any(graph.find_nodes(op="call_function", target=op) for graph in graphs):
        tensors = (x for x in inputs if isinstance(x, torch.Tensor) and x.layout == torch.strided)
        vars(details)["fusecheck_offsets"] = [str(x.storage_offset()) for x in tensors]


def mark_views(stock: Callable[[Graph], None], graph: Graph) -> None:
    def views() -> set[Node]:
        return set(graph.find_nodes(op="call_function", target=aten.as_strided.default))

    earlier = views()
    stock(graph)
    for node in views() - earlier:
        node.meta[_MADE_FOR_A_CALL] = True


def write_neighbours_in_place(_: None, graph: Graph) -> None:
    op = torch.ops.higher_order.auto_functionalized_v2
    for call in graph.find_nodes(op="call_function", target=op):
        bases = call.kwargs["_all_bases"]
        if free := [at for at in call.meta.get(_COPIED, ()) if _is_free(bases[at], call)]:
            fired(__name__)
            call.meta[_COPIED] = [at for at in call.meta[_COPIED] if at not in free]


def _is_free(base: Node | None, call: Node) -> bool:
    """Whether only its neighbours in the storage keep the call from writing to this input."""
    if base is None or base.op != "placeholder":
        return False
    bases = [x for x in call.kwargs["_all_bases"] if x is not None]
    others = [x for x in bases if x is not base and get_node_storage(x) == get_node_storage(base)]
    updates = [x for x in base.users if x.target is aten.copy_.default and x.args[0] is base]
    readers = (user for user in _users(base) if user not in updates)
    return (
        bool(others and updates)
        and bases.count(base) == 1
        and all(are_apart(base.meta["val"], other.meta["val"]) for other in others)
        and all(reader is call or (reader < call and _is_plain(reader)) for reader in readers)
    )


def _users(value: Node) -> Iterator[Node]:
    for user in value.users:
        yield from _users(user) if is_view(user) else [user]


def _is_plain(node: Node) -> bool:
    """Whether its result is known to have memory of its own."""
    return isinstance(node.target, torch._ops.OpOverload) and not node.target._schema.is_mutable


@lowers([aten.as_strided.default])
def lower_as_strided(node: Node, x: Box, sizes: Any, strides: Any, offset: Any = None) -> Any:
    owner = viewed(node)
    if _MADE_FOR_A_CALL not in node.meta or owner.op != "placeholder" or offset is None:
        return None
    whole = owner.meta["val"]
    start = sympy.sympify(whole.storage_offset())
    if start == 0 or whole.dtype != x.get_dtype():
        return None
    fired(__name__)
    # torch's copy includes the storage before the input, but no guard says that it exists.
    is_copy = [user.target for user in node.users] == [aten.clone.default]
    if is_copy and offset == 0 and [*strides] == [1] and _is_viewed_again(node, start):
        own = lowered(aten.as_strided, x, [sizes[0] - start], [1], 0)
        return lowered(aten.constant_pad_nd, own, [start, 0], 0)
    return lowered(aten.as_strided, x, sizes, strides, offset - start)


def _is_viewed_again(node: Node, start: sympy.Expr) -> bool:
    (copy,) = node.users
    return all(
        user.target is aten.as_strided.default
        and sympy.sympify(user.meta["val"].storage_offset()) == start
        for user in copy.users
    )
