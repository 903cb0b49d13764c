"""A pad or a `cat` copies what a kernel has just written for a matmul.

Defect: a norm whose result goes to a router and, padded, to the experts is written, read and
written again: twice the bytes.

Cause: a pad is always a copy. A `cat` can have its input computed in place, but not once a matmul
has fixed that input's strides.

Fix: compute the value straight into its slice of the larger result, and let the matmuls read that
slice.

Safe because: it applies only where nothing writes to either tensor, and the smaller one does not
leave the graph. Rows stay aligned to 16 bytes, so a matmul needs no copy of its own.

Upstream: vllm#25477.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch.fx import GraphModule, Node

from ...costs.device import VECTOR_BYTES
from ..compat.protocols import Box
from ..failures import fired
from ..fx import RESHAPES, bytes_of, insert_before, is_call, is_view, viewed
from .table import lowered, lowers

aten = torch.ops.aten
_MARK = "fusecheck_in_place"
_MATMULS = (aten.mm.default, aten.addmm.default)


@lowers([aten.cat.default])
def lower_cat(node: Node, parts: Sequence[Box], dim: int = 0) -> Box | None:
    if _MARK not in node.meta:
        return None
    return ir.TensorBox(ir.ConcatKernel.create(parts, len(parts[0].get_size()) - 1))


@lowers([aten.constant_pad_nd.default])
def lower_pad(node: Node, x: Box, padding: Any, fill: Any = 0) -> Box | None:
    if _MARK not in node.meta:
        return None
    like = {"dtype": x.get_dtype(), "device": x.get_device()}
    before, after = (
        [lowered(aten.full, [*x.get_size()[:-1], width], fill, **like)] if width else []
        for width in padding[:2]
    )
    arguments = node.args
    node.args = ([arguments[0]],)  # ConcatKernel looks for a cat's list in the current node.
    try:
        return lower_cat(node, [*before, x, *after])
    finally:
        node.args = arguments


def join_in_place(_: None, module: GraphModule) -> None:
    joins = (aten.constant_pad_nd.default, aten.cat.default)
    nodes = [node for node in module.graph.nodes if node.target in joins]
    if sum(map(_join, nodes)):
        fired(__name__)
        module.recompile()


def _join(join: Node) -> bool:
    parts, result = _parts(join), join.meta["val"]
    if not parts or not result.is_cuda or not result.is_contiguous():
        return False
    widths = [x.meta["val"].shape[-1] if isinstance(x, Node) else x for x in parts]
    if not all(type(x) is int and x * result.itemsize % VECTOR_BYTES == 0 for x in widths):
        return False
    values = [x for x in parts if isinstance(x, Node)]
    value = max(values, key=bytes_of)
    if not _can_share(value, join, values):
        return False
    first = min(value.users)
    if any(other > first or other is first for other in values):
        return False
    if first is not join:
        first.prepend(join)
    join.meta[_MARK] = True
    at = parts.index(value)
    start, last = sum(widths[:at]), result.dim() - 1
    inside = insert_before(join.next, aten.slice.Tensor, join, last, start, start + widths[at])
    value.replace_all_uses_with(inside, lambda user: user is not join)
    return True


def _parts(join: Node) -> list[Any]:
    """The tensors, and the widths of padding, that lie side by side in each row."""
    if join.kwargs:
        return []
    if join.target is aten.cat.default:
        tensors, dim = (*join.args, 0)[:2]
        is_last = dim in (-1, join.meta["val"].dim() - 1)
        return list(tensors) if is_last else []  # type: ignore[arg-type]
    value, padding = join.args[:2]
    amounts: list[Any] = list(padding)
    is_plain = all(type(x) is int and x >= 0 for x in amounts) and not any(amounts[2:])
    is_number = all(isinstance(x, int | float) for x in join.args[2:])
    if not (is_plain and is_number and any(amounts)):
        return []
    return [part for part in (amounts[0], value, amounts[1]) if part != 0]


def _can_share(value: Node, join: Node, values: list[Node]) -> bool:
    result = join.meta["val"]
    is_generated = not is_call(value) and not is_view(value)
    is_alike = all(
        (x.meta["val"].dtype, x.meta["val"].dim()) == (result.dtype, result.dim()) for x in values
    )
    is_most = values.count(value) == 1 and 2 * bytes_of(value) >= bytes_of(join)
    readers = [user for user in value.users if user is not join]
    # With pointwise uses alone, stock never stores the result.
    is_stored = any(map(is_call, _uses(join)))
    return (
        (is_generated and is_alike and is_most and is_stored)
        and bool(readers)
        and all(_only_feeds_matmuls(reader, value) for reader in readers)
        and not any(_may_write(use) for x in (join, *values) for use in _uses(viewed(x)))
    )


def _only_feeds_matmuls(reader: Node, value: Node) -> bool:
    if reader.target in RESHAPES:
        width = reader.meta["val"].shape[-1]
        keeps_rows = type(width) is int and width == value.meta["val"].shape[-1]
        return keeps_rows and all(_only_feeds_matmuls(user, value) for user in reader.users)
    return reader.target in _MATMULS


def _uses(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _uses(user) if is_view(user) else [user]


def _may_write(use: Node) -> bool:
    is_op = isinstance(use.target, torch._ops.OpOverload)
    return use.op != "output" and (not is_op or use.target._schema.is_mutable)
