"""An embedding's backward goes through a float32 copy of the whole table.

Defect: the gradient of a few thousand rows fills a float32 table with zeros, adds into it, and
reads all of it again to cast it. That is five times the result's bytes, and three times its memory.

Cause: `embedding_dense_backward` is an `index_put` that accumulates into zeros, and Inductor stores
the target of every `index_put` whole.

Fix: give each row that is used a slot in a table with one row for each index, and add into that.
Whatever uses the result reads a row's slot, or takes zero if it has none.

Safe because: the same terms are added in float32 with the same atomics. It applies to any
`index_put` or `index_add` into zeros whose one use is pointwise, if the cost model expects a gain.
An index that is computed from floats stays stock's.
With more indices than rows, as a dynamic size can have, each row is its own slot.
"""

from collections.abc import Sequence

import sympy
import torch
from torch._inductor import inductor_prims, ir
from torch._inductor.virtualized import V, ops
from torch.fx import Node

from ...costs.device import Device
from ...costs.model import fitted, microseconds
from ...costs.work import Work
from ..compat.protocols import Box, Element
from ..compat.releases import size_estimate
from ..failures import fired
from .table import lowered, lowers

aten, prims = torch.ops.aten, torch.ops.prims
_CHECKED = (aten.index_put.default, aten.index_put_.default)
_UNCHECKED = (aten._unsafe_index_put.default, inductor_prims._unsafe_index_put_)


@lowers([aten._unsafe_masked_index_put_accumulate.default])
def lower_masked(
    node: Node, table: Box, mask: Box, indices: Sequence[Box | None], terms: Box
) -> Box | None:
    """Lower the masked form of newer releases. An index out of range adds 0 to the nearest row."""
    if (index := _row_index(node, table, indices, terms)) is None:
        return None
    dtype, rows, index_at = index.get_dtype(), table.get_size()[0], index.make_loader()

    def in_range(at: list[sympy.Expr]) -> Element:
        first, last = (ops.index_expr(x, dtype) for x in (-rows, rows - 1))
        return ops.minimum(ops.maximum(index_at(at), first), last)

    clamped = ir.Pointwise.create(
        device=index.get_device(), dtype=dtype, inner_fn=in_range, ranges=index.get_size()
    )
    return _add_into_slots(table, clamped, lowered(aten.where, mask, terms, 0))


@lowers([*_CHECKED, *_UNCHECKED])
def lower(
    node: Node, table: Box, indices: Sequence[Box | None], terms: Box, accumulate: bool = False
) -> Box | None:
    index = _row_index(node, table, indices, terms) if accumulate else None
    return None if index is None else _add_into_slots(table, index, terms)


def _row_index(node: Node, table: Box, indices: Sequence[Box | None], terms: Box) -> Box | None:
    """The index that selects the table's rows, or None if the fix does not apply."""
    index, *others = indices
    if index is None or any(other is not None for other in others) or not _is_temporary(node):
        return None
    if not table.get_device() == index.get_device() == terms.get_device():
        return None
    # Two kernels compute the index, and each may round a float on the way in its own manner.
    is_exact = not any(V.graph.get_dtype(x).is_floating_point for x in index.get_read_names())
    is_wide = index.get_dtype() in (torch.int32, torch.int64)
    return index if is_exact and is_wide and _pays(table, index) else None


def _add_into_slots(table: Box, index: Box, terms: Box) -> Box:
    fired(__name__)
    device, (rows, *row) = table.get_device(), table.get_size()
    slots = lowered(aten.full, [rows], -1, dtype=torch.int64, device=device)
    # If several indices name one row, any of their slots may win.
    slots = lowered(aten.index_put_, slots, [index], _places(index, rows), False)
    shape = [sympy.Min(index.get_numel(), rows), *row]
    sums = lowered(aten.full, shape, 0, dtype=table.get_dtype(), device=device)
    own = lowered(aten._unsafe_index, slots, [index])
    sums = lowered(inductor_prims._unsafe_index_put_, sums, [own], terms, True)
    slot_of, sum_at = slots.make_loader(), sums.make_loader()

    def element(at: list[sympy.Expr]) -> Element:
        def load() -> Element:
            slot = ops.indirect_indexing(slot_of(at[:1]), shape[0], False, False)
            return sum_at([slot, *at[1:]])

        return ops.masked(ops.ge(slot_of(at[:1]), ops.constant(0, torch.int64)), load, 0.0)

    return ir.Pointwise.create(
        device=device, dtype=table.get_dtype(), inner_fn=element, ranges=table.get_size()
    )


def _places(index: Box, rows: sympy.Expr) -> Box:
    """For each index, a slot that no other row gets."""
    sizes, row_at = index.get_size(), index.make_loader()
    strides = ir.FlexibleLayout.contiguous_strides(sizes)

    def place(at: list[sympy.Expr]) -> Element:
        flat = ops.index_expr(
            sum(i * step for i, step in zip(at, strides, strict=True)), torch.int64
        )
        if V.graph.sizevars.statically_known_leq(index.get_numel(), rows):
            return flat
        count, end = (ops.index_expr(x, torch.int64) for x in (index.get_numel(), rows))
        row = ops.to_dtype(row_at(at), torch.int64)
        row = ops.where(ops.lt(row, ops.constant(0, torch.int64)), ops.add(row, end), row)
        return ops.where(ops.le(count, end), flat, row)

    return ir.Pointwise.create(
        device=index.get_device(), dtype=torch.int64, inner_fn=place, ranges=sizes
    )


def _is_temporary(node: Node) -> bool:
    """Whether `node` adds into new float32 GPU zeros, and only one pointwise op reads the sum."""
    zeros, value = node.args[0], node.meta["val"]
    is_new = isinstance(zeros, Node) and zeros.target is aten.full.default and len(zeros.users) == 1
    if not (is_new and zeros.args[1] == 0 and len(node.users) == 1):
        return False
    use = next(iter(node.users)).target
    is_pointwise = torch.Tag.pointwise in getattr(use, "tags", ())
    return (
        (is_pointwise or use is prims.convert_element_type.default)
        and (value.is_cuda and value.dtype == torch.float32 and value.dim() > 1)
        and not torch.are_deterministic_algorithms_enabled()
    )


def _pays(table: Box, index: Box) -> bool:
    device = Device.of(table.get_device())
    rows, row, used = (
        size_estimate(V.graph.sizevars, sympy.sympify(size))
        for size in (table.get_size()[0], sympy.prod(table.get_size()[1:]), index.get_numel())
    )

    def fill_and_read(size: float) -> float:
        fill = Work("pointwise", size / 4, size / 4, written=size)
        read = Work("pointwise", size / 4, size / 4, read=size)
        return microseconds(fill, device) + microseconds(read, device)

    ours = fill_and_read(4 * used * row) + fill_and_read(8 * rows)
    return used > 0 and fill_and_read(4 * rows * row) > ours * (1 + fitted()["error"])
