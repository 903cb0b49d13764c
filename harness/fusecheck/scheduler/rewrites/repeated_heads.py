"""Keys and values are copied for each query head that shares them.

Defect: with a mask, transformers repeats the heads of the KV cache before attention, as many models
written by hand do. A decode step then writes several times the cache's size, and reads it back.

Cause: attention is a library call, so Inductor stores its operands as the graph spells them.

Fix: cuDNN's attention and flash attention get the heads without the repetition, as `enable_gqa`
would pass them. The efficient backend takes those only on later releases. But if each head has one
query, the heads that share their keys become the queries of one head.

Safe because: each query meets the same keys, values and mask as before. Heads that are not aligned
to 16 bytes are still copied, but only once.

Limit: it leaves attention with dropout, and a copy that something else reads, as a backward does.
It also leaves heads that are written after the copy, or that would keep a larger result alive.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch._inductor import ir
from torch._inductor.lowering import sdpa_constraint
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.operator_schemas import normalize_function

from ..compat.protocols import Box
from ..failures import fired
from ..fx import RESHAPES, bytes_of, insert_before, is_pointwise, is_view, typical, viewed
from ..lowerings.table import lowered, lowers

aten = torch.ops.aten
_EFFICIENT = aten._scaled_dot_product_efficient_attention.default
_ATTENTIONS = (
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_flash_attention.default,
    _EFFICIENT,
)
_READERS = aten.cat.default, aten.clone.default, *_ATTENTIONS
_WRITES = aten.index_put.default, aten.slice_scatter.default, aten.select_scatter.default
_VECTOR = 8
"""Attention needs its rows to begin on a multiple of this many elements."""
_LEAST_TO_FOLD = 4096
"""The elements of all queries. With fewer, the copy is cheap and brings the keys into L2."""


class _Repetition(NamedTuple):
    chain: list[Node]
    """From attention's operand back to the heads, which have one element along `dim`."""
    dim: int
    times: int
    order: list[int]
    """The permutation that follows the repetition."""

    def may_be_overwritten(self, call: Node) -> bool:
        """Whether a write may lie between the copy and `call`. It could then not be in place."""
        node, storage = self.chain[-3], viewed(self.chain[-1])
        while (node := node.next) is not call:
            only_reads = is_view(node) or is_pointwise(node) or node.target in _READERS
            if not only_reads and storage in map(viewed, node.all_input_nodes):
                return True
        return False

    def undo(self, call: Node, position: int) -> None:
        heads = insert_before(call, aten.select.int, self.chain[-1], self.dim, 0)
        call.update_arg(position, insert_before(call, aten.permute.default, heads, self.order))
        for node in self.chain:
            if not node.users:
                call.graph.erase_node(node)


def share_heads(module: GraphModule) -> None:
    for call in [node for node in module.graph.nodes if node.target in _ATTENTIONS]:
        if call.args[0].meta["val"].is_cuda and not torch.version.hip and _share(call):
            fired(__name__)


def _share(call: Node) -> bool:
    named = normalize_function(call.target, call.args, call.kwargs, None, None, True)
    if not named:
        return False
    options, (keys, values) = named.kwargs, map(_repetition, call.args[1:3])
    if not (keys and values) or keys.times != values.times or options["dropout_p"] != 0:
        return False
    if (
        keys.may_be_overwritten(call)
        or values.may_be_overwritten(call)
        or _holds_more(keys, values)
    ):
        return False
    if call.target is _EFFICIENT and not _can_fold(call, options):
        return False
    keys.undo(call, 1)
    values.undo(call, 2)
    if call.target is _EFFICIENT:
        call = _fold(call, keys.times)
    call.meta[__name__] = True
    return True


def _repetition(operand: Node) -> _Repetition | None:
    """How `operand` repeats each head in a row, if it does and only attention needs that."""
    chain, order = [operand], [0, 1, 2, 3]
    if operand.target is aten.permute.default:
        order = [dim % 4 for dim in operand.args[1]]
        chain.append(operand.args[0])
    for targets in (RESHAPES, [aten.clone.default], [aten.expand.default]):
        if chain[-1].target not in targets:
            return None
        chain.append(chain[-1].args[0])
    *_, merged, _, expanded, source = chain
    is_private = all(len(node.users) == 1 for node in chain[1:-1])
    if not is_private or any(user.target not in _ATTENTIONS for user in operand.users):
        return None
    wide, heads = [*expanded.meta["val"].shape], order[1]
    if len(wide) != 5 or any(type(size) is not int for size in wide[heads : heads + 2]):
        return None
    before, (groups, times), after = wide[:heads], wide[heads : heads + 2], wide[heads + 2 :]
    is_repetition = _has_shape(source, [*before, groups, 1, *after]) and times > 1
    if not (is_repetition and _has_shape(merged, [*before, groups * times, *after])):
        return None
    return _Repetition(chain, heads + 1, times, order)


def _has_shape(node: Node, shape: list[Any]) -> bool:
    own = [*node.meta["val"].shape]
    return len(own) == len(shape) and statically_known_true(sym_eq(own, shape))


def _holds_more(keys: _Repetition, values: _Repetition) -> bool:
    """Whether the heads are views of results that are larger than their copies."""
    storages = {viewed(x.chain[-1]) for x in (keys, values)}
    held = sum(bytes_of(x) for x in storages if not _is_in_an_input(x))
    return held > sum(map(bytes_of, {keys.chain[0], values.chain[0]}))


def _is_in_an_input(node: Node) -> bool:
    """Whether it is an input, or an input after writes."""
    while is_view(node) or node.target in _WRITES:
        node = node.args[0]
    return node.op != "call_function"


def _can_fold(call: Node, options: dict[str, Any]) -> bool:
    batch, heads, _, width = call.args[0].meta["val"].shape
    mask, keys = options["attn_bias"], call.args[1].meta["val"].shape[2]
    return (
        not options["is_causal"]
        and typical(batch) * typical(heads) * typical(width) >= _LEAST_TO_FOLD
        and _has_shape(call.args[0], [batch, heads, 1, width])
        and _has_shape(call.args[1], [batch, heads, keys, width])
        and (mask is None or (mask is call.args[3] and _has_shape(mask, [batch, heads, 1, keys])))
        and all(
            x.target is operator.getitem and (x.args[1] == 0 or not x.users) for x in call.users
        )
    )


def _fold(call: Node, times: int) -> Node:
    """Replace `call` with one in which `times` heads of one query each are one head."""

    def with_heads(node: Node, heads: int, queries: int) -> Node:
        batch, _, _, width = (
            size if type(size) is int else insert_before(call, aten.sym_size.int, node, dim)
            for dim, size in enumerate(node.meta["val"].shape)
        )
        return insert_before(call, aten.reshape.default, node, [batch, heads, queries, width])

    query, keys, values, mask, *options = call.args
    groups = keys.meta["val"].shape[1]
    query, mask = (x and with_heads(x, groups, times) for x in (query, mask))
    folded = insert_before(call, _EFFICIENT, query, keys, values, mask, *options, **call.kwargs)
    result = insert_before(call, operator.getitem, folded, 0)
    result = with_heads(result, groups * times, 1)
    for user in [user for user in call.users if user.args[1] == 0]:
        user.replace_all_uses_with(result)
    for node in (*call.users, call):
        call.graph.erase_node(node)
    return folded


@lowers(_ATTENTIONS)
def lower(call: Node, *args: Any, **kwargs: Any) -> Any:
    """Align the heads, as their repetition did. Only now are writes in place and layouts final."""
    if __name__ not in call.meta:
        return None
    (query, keys, values, *rest), kwargs = sdpa_constraint(call, *args, **kwargs)
    return lowered(call.target, query, _aligned(keys), _aligned(values), *rest, **kwargs)


def _aligned(heads: Box) -> Box:
    stored, sizes = ir.ExternKernel.realize_input(heads), V.graph.sizevars
    *outer, (_, last) = zip(stored.get_size(), stored.get_stride(), strict=True)
    steps = [step for size, step in outer if size != 1]
    is_part = isinstance(V.graph.get_buffer(stored.get_name()).layout, ir.NonOwningLayout)
    has_whole_vectors = all(
        x != 0 and sizes.statically_known_multiple_of(x, _VECTOR) for x in steps
    )
    if last == 1 and has_whole_vectors and not (is_part or ir.is_unaligned(stored)):
        return heads
    return ir.ExternKernel.require_contiguous(ir.ExternKernel.copy_input(heads))
