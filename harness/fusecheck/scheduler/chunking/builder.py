"""Adding nodes to a graph so that they can all be taken out again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from ..fx import fakes
from .region import Refused

aten = torch.ops.aten
_PROVENANCE = "stack_trace", "original_aten", "from_node", "source_fn_stack", "nn_module_stack"


class Builder:
    """Adds nodes at the graph's end, where nothing uses them yet."""

    def __init__(self, first: Node) -> None:
        self._graph, self._mode = first.graph, first.meta["val"].fake_mode
        self.origin = first
        """The node to which new ones are attributed."""
        self.added: list[Node] = []
        values = ((node, node.meta.get("val")) for node in reversed(self._graph.nodes))
        self._sizes = {x.node.expr: node for node, x in values if isinstance(x, torch.SymInt)}

    def __call__(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        with self._mode:
            value = target(*fakes(args), **fakes(kwargs))
        with self._graph.inserting_before(self._graph.output_node()):
            node = self._graph.call_function(target, args, kwargs)
        node.meta.update({x: self.origin.meta[x] for x in _PROVENANCE if x in self.origin.meta})
        node.meta.update(val=value, partitioner_tag="is_forward")
        self.added.append(node)
        return node

    def sizes(self, shape: Sequence[Any]) -> list[Any]:
        """`shape`, with each dynamic size replaced by the graph's node for it."""
        exprs = [x.node.expr if isinstance(x, torch.SymInt) else x for x in shape]
        if unknown := [x for x in exprs if x not in self._sizes and not str(x).isdecimal()]:
            raise Refused(f"no node has the size {unknown[0]}")
        return [self._sizes.get(x) or int(x) for x in exprs]

    def reshape(self, node: Node, shape: Sequence[Any]) -> Node:
        return self(aten.reshape.default, node, self.sizes(shape))

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        is_there = node.meta["val"].dtype == dtype
        return node if is_there else self(torch.ops.prims.convert_element_type.default, node, dtype)

    def flag_from(self, nodes: Sequence[Node]) -> Node | None:
        """A boolean that depends on all of `nodes`. It only forces an order, and means nothing."""
        flag = None
        for node in nodes:
            for _ in node.meta["val"].shape:
                node = self(aten.select.int, node, 0, 0)
            own = self(aten.ne.Scalar, node, 0)
            flag = self(aten.logical_or.default, flag, own) if flag else own
        return flag

    def after(self, node: Node, flag: Node | None) -> Node:
        """A node with the value of `node` that cannot be computed before `flag`."""
        return self(aten.where.self, flag, node, node) if flag else node

    def remove_unused(self) -> None:
        """Erase the unused new nodes. One may use a later one, so no single sweep would do."""
        waiting, own = [*self.added], {*self.added}
        while waiting:
            if not (node := waiting.pop()).users and not node._erased:
                waiting += own.intersection(node.all_input_nodes)
                self._graph.erase_node(node)
