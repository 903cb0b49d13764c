"""The nodes of a joint graph that hold all the logits, and how results leave them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from ..fx import RESHAPES

aten, prims = torch.ops.aten, torch.ops.prims
PROJECTIONS = aten.mm.default, aten.addmm.default
SAME_ELEMENTS = (
    *(*RESHAPES, aten.alias.default, aten.clone.default),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims),
)
_LINEAR = (
    *(*SAME_ELEMENTS, aten.expand.default, aten.permute.default, aten.neg.default),
    *(aten.sum.default, aten.sum.dim_IntList, prims.convert_element_type.default),
)
_PRODUCTS = aten.mul.Tensor, aten.mul.Scalar, aten.mm.default
_QUOTIENTS = aten.div.Tensor, aten.div.Scalar
_TERMS = {
    **dict.fromkeys((aten.add.Tensor, aten.sub.Tensor), (0, 1)),
    **dict.fromkeys((aten.scatter.src, aten.scatter_add.default), (0, 3)),
    **dict.fromkeys((aten.select_scatter.default, aten.slice_scatter.default), (0, 1)),
    aten.where.self: (1, 2),
}
"""For an op that is linear in several arguments together, their positions."""


class Refused(Exception):
    """Raised when a loss cannot be chunked. The graph then stays as it is."""


def shape_of(node: Node) -> Sequence[Any]:
    if not isinstance(value := node.meta.get("val"), torch.Tensor):
        raise Refused(f"{node} is no tensor")
    return list(value.shape)


def are_equal(first: Any, second: Any) -> bool:
    return bool(statically_known_true(first == second))


def reached_from(sources: Iterable[Node]) -> set[Node]:
    found, waiting = set[Node](), [*sources]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.users
    return found


class Region:
    """The nodes that follow `head`, a matmul with a row for each token. Raises Refused."""

    def __init__(self, head: Node) -> None:
        self.head, self.following = head, reached_from([head])
        self.tokens, self.words = shape_of(head)
        inputs = head.graph.find_nodes(op="placeholder")
        tangents = [node for node in inputs if "tangents" in str(node.target)]
        self.backward = reached_from(tangents)
        self.wide, self.exits = {head}, list[Node]()
        for node in (x for x in head.graph.nodes if x in self.following):
            if not self.wide.isdisjoint(node.all_input_nodes):
                if node.op != "call_function":
                    raise Refused("the logits have another use")
                stays = self.is_wide(node) and node.target not in PROJECTIONS
                if stays or node.target is aten.permute.default:
                    self.wide.add(node)
                else:
                    self.exits.append(node)
        if not self.exits or self._meets_a_write():
            raise Refused("it writes into an input, or reads one that the graph overwrites")
        if any(x.meta["val"].dtype == torch.float16 for x in self.wide):
            raise Refused("float16 gradients need the loss's scale")
        if head in self.backward or any("recompute" in node.meta for node in self.wide):
            raise Refused("it is a gradient, or checkpointed")
        if any(x.target in PROJECTIONS and x not in self.backward for x in self.exits):
            raise Refused("another layer follows")
        sources = [x for x in tangents if not reached_from([x]).isdisjoint(self.exits)]
        if len(sources) > 1 or any(map(shape_of, sources)):
            raise Refused("its gradient does not follow from one number")
        self.tangent = sources[0] if sources else None

    def _meets_a_write(self) -> bool:
        """Whether the region uses a tensor that the graph overwrites.

        Chunks go to the graph's end, where they would see the new value.
        """
        writes = (x for x in self.head.graph.nodes if _is_mutable(x))
        written = (y for x in writes for y in tree_leaves(x.args[:1]) if isinstance(y, Node))
        return not reached_from(written).isdisjoint([*self.wide, *self.exits])

    def width_of(self, node: Node) -> int:
        """The elements of one token's row, in a tensor that has its tokens first."""
        shape = shape_of(node)
        if are_equal(math.prod(shape), self.tokens):
            return 1
        if shape and type(shape[-1]) is int and are_equal(math.prod(shape[:-1]), self.tokens):
            return shape[-1]
        raise Refused(f"{node} has no row for each token")

    def is_wide(self, node: Node) -> bool:
        try:
            return bool(self.width_of(node) == self.words)
        except Refused:
            return False

    def check_linear(self, node: Node) -> None:
        """Refuse a node that is not linear in the tangent, which we take as 1 and scale later."""
        varying = [
            at for at, x in enumerate(node.args) if isinstance(x, Node) and x in self.backward
        ]
        if node.target in _PRODUCTS:
            is_linear = len(varying) == 1
        elif terms := _TERMS.get(node.target):
            others = (node.args[at] for at in terms if at not in varying)
            is_linear = {*varying} <= {*terms} and all(map(is_zero, others))
        else:
            is_linear = node.target in (*_LINEAR, *_QUOTIENTS) and varying == [0]
        if not is_linear or not node.meta["val"].is_floating_point():
            raise Refused(f"{node} may not be linear in the tangent")


def _is_mutable(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_zero(value: Any) -> bool:
    if not isinstance(value, Node):
        return bool(value == 0)
    position = {aten.full.default: 1, aten.scalar_tensor.default: 0}.get(value.target)
    return position is not None and is_zero(value.args[position])
