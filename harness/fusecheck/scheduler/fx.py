"""Questions about FX graphs that several fixes ask."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config, lowering
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._pytree import tree_leaves

NOT_WORTH_A_LAUNCH = 2**20
"""A saving of peak memory up to this many bytes does not justify another launch."""
RESHAPES = tuple(getattr(torch.ops.aten, x).default for x in ("reshape", "view", "_unsafe_view"))
_LOWERED_TO_CALLS = {
    *("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"),
    *("_int_mm", "_scaled_mm", "_scaled_mm_v2", "_grouped_mm", "_scaled_grouped_mm"),
}


def is_view(node: Node) -> bool:
    """Whether the result shares the memory of the first argument."""
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and is_view(node.args[0])
    if node.target is torch.ops.aten._unsafe_view.default:
        return True
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def is_pointwise(node: Node) -> bool:
    """Whether each element of the result follows from the operands' elements at its place."""
    tags = getattr(node.target, "tags", ())
    is_pure = torch.Tag.nondeterministic_seeded not in tags and "memory_format" not in node.kwargs
    is_cast = node.target is torch.ops.prims.convert_element_type.default
    return is_cast or (torch.Tag.pointwise in tags and is_pure)


def viewed(node: Node) -> Node:
    """The node that owns the memory."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def fakes(arguments: Any) -> Any:
    """`arguments` with each node's fake value in its place."""
    return torch.fx.node.map_arg(arguments, lambda node: node.meta["val"])


def insert_before(
    place: Node, target: Callable[..., Any], *args: Any, value: Any = None, **options: Any
) -> Node:
    """Add a call that is attributed to `place`. Its fake `value` is computed unless given."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(target, args, options)
    if value is None:
        with V.fake_mode:
            value = target(*fakes(args), **fakes(options))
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


def are_apart(a: Tensor, b: Tensor) -> bool:
    """Whether one view ends before the other begins, in all memory or within each row."""

    def ends_before(first: Tensor, second: Tensor, row: Any = None) -> bool:
        def span(view: Tensor) -> tuple[Any, Any]:
            start = view.storage_offset() % row if row is not None else view.storage_offset()
            steps = zip(view.shape, view.stride(), strict=True)
            inner = (x for x in steps if row is None or not statically_known_true(x[1] % row == 0))
            return start, start + sum((size - 1) * stride for size, stride in inner)

        (_, end), (start, last) = span(first), span(second)
        fits = row is None or statically_known_true(last < row)
        return fits and statically_known_true(end < start)

    rows = [None, *(x for x in a.stride() if statically_known_true(x > 1))]
    return a.itemsize == b.itemsize and any(
        ends_before(a, b, row) or ends_before(b, a, row) for row in rows
    )


def is_call(node: Node) -> bool:
    """Whether the op needs its inputs in memory, and no generated kernel takes it in."""
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or op.namespace not in ("aten", "prims"):
        return True
    return (
        op._schema.is_mutable
        or op in lowering.fallbacks
        or op.overloadpacket.__name__ in _LOWERED_TO_CALLS
    )


def bytes_of(node: Node) -> int:
    if node.op == "output" or node.target is torch.ops.aten.copy_.default:
        return 0
    tensors = (x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))
    return sum(math.prod(map(typical, x.shape)) * x.itemsize for x in tensors)


def typical(size: Any) -> int:
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return config.unbacked_symint_fallback if hint is None else int(hint)
