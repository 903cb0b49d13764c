"""A write through a view of an input copies the whole input out and back.

Defect: `pool.view(torch.uint8)[slots] = keys` copies the whole pool out, updates the copy, and
copies it back. So does a write through a reshape, and a write through a slice, or a second write,
also to the input itself.

Cause: tracing turns the write into a pure scatter between a view and its inverse, with a final copy
into the input. Inductor makes a scatter in place again only if it applies to the input itself.

Fix: write into an input in place when the write goes through a view of it.

Safe because: we first follow the whole chain from the input to that final copy, working out where
each value would lie in the input's memory. Nothing changes unless the chain ends exactly on the
input, holds every write, and no value is read after a later write has replaced it. The write is
made in the input's own dtype, with the new values reinterpreted bit for bit.

Left to stock: boolean masks, `scatter_`, accumulation through another dtype, views from `unbind`,
and a function that returns the pool or a view of it. Through a dtype of another width, also:
writing a Python scalar, indexing the last dimension, and reading before the write.

Upstream: pytorch#173781, pytorch#195285.
"""

import operator
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._inductor import ir, lowering
from torch._inductor.fx_passes import reinplace
from torch._inductor.fx_utils import get_node_storage
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import (
    free_unbacked_symbols,
    statically_known_true,
    sym_eq,
)

from ...compat.protocols import Box
from ...failures import fired
from ...fx import fakes, insert_before, is_view, same_elements, viewed

aten = torch.ops.aten
_INDEXED = (aten.index_put.default, aten._unsafe_index_put.default)
# Views that mean the same whatever the strides are, and reach no element twice.
_PLAIN_VIEWS = (
    *(aten.view, aten._unsafe_view, aten.reshape, aten.alias, aten.permute),
    *(aten.squeeze, aten.unsqueeze),
    *(aten.select, aten.slice, aten.split, aten.split_with_sizes, aten.diagonal),
)


def write_in_place(graph: Graph) -> None:
    for final_copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        if final_copy.args[0].op == "placeholder" and isinstance(final_copy.args[1], Node):
            chain = _Chain(final_copy)
            if chain.can_be_in_place() and chain.stock_copies():
                fired(__name__)
                chain.make_in_place()


@dataclass(frozen=True)
class _Place:
    """Where a value would lie if every write were in place."""

    region: Tensor
    """A fake view of the input, or a list of them."""
    writes: int = 0
    """How many writes the value has seen."""
    covers_from: int = 0
    """Every write after the first `covers_from` ones fell within the region."""
    resized: bool = False
    """True if it was reached through a dtype of another width, where Inductor loses aliasing."""


class _Chain:
    """The views and scatters between one input and the copy that updates it."""

    def __init__(self, final_copy: Node) -> None:
        self._final_copy = final_copy
        self._input, self._result = final_copy.args[:2]
        self._whole: Tensor = self._input.meta["val"]
        self._places = {self._input: _Place(self._whole)}
        self._writes: dict[Node, Tensor] = {}
        self._read_resized = False
        self._is_through_view = False

    def can_be_in_place(self) -> bool:
        if not _is_scatter(viewed(self._result)) or self._final_copy.users:
            return False
        for node in self._input.graph.nodes:
            if node is self._final_copy or self._places.keys().isdisjoint(node.all_input_nodes):
                continue
            try:
                with V.fake_mode:
                    if not self._follow(node):
                        return False
            except (RuntimeError, ValueError):  # The input's strides do not allow some view.
                return False
        last = self._places.get(self._result)
        return (
            last is not None and self._is_current(last) and same_elements(last.region, self._whole)
        )

    def stock_copies(self) -> bool:
        if self._is_chain_of_small_writes():
            return True
        # From 2.13 stock handles a single scatter through a view of the whole input.
        is_handled = getattr(reinplace, "_is_layout_preserving_view_copy_back", None)
        write = viewed(self._result)
        if is_handled and write.target in _INDEXED and viewed(write.args[0]) is self._input:
            return self._is_through_view and not is_handled(
                self._input, self._result, write.args[0], write
            )
        return self._is_through_view

    def _is_chain_of_small_writes(self) -> bool:
        """Whether stock would copy for a chain of slice writes, since only its last is in place."""
        slices = [region for node, region in self._writes.items() if node.target not in _INDEXED]
        if not slices or len(self._writes) < 2:
            return False
        covers_little = statically_known_true(2 * sum(map(_bytes, slices)) <= _bytes(self._whole))
        return covers_little or any(node.target in _INDEXED for node in self._writes)

    def _is_current(self, place: _Place) -> bool:
        return place.writes == len(self._writes)

    def _follow(self, node: Node) -> bool:
        first = node.args[0] if node.args else None
        source = self._places.get(first) if isinstance(first, Node) else None
        if source and is_view(node):
            return self._follow_view(node, source)
        if source and _is_scatter(node):
            return self._follow_scatter(node, source)
        if node.target in reinplace.META_ONLY_OPS:
            return node.target in (aten.sym_size.int, aten.sym_numel.default)
        read = [x for x in node.all_input_nodes if x in self._places]
        self._read_resized |= any(self._places[x].resized for x in read)
        return (
            node.op != "output"
            and all(self._is_current(self._places[x]) for x in read)
            and not _may_write_or_alias(node, read)
        )

    def _follow_view(self, node: Node, source: _Place) -> bool:
        if node.target is not operator.getitem and node.target.overloadpacket not in _PLAIN_VIEWS:
            return False
        if free_unbacked_symbols(node.meta["val"]) - free_unbacked_symbols(self._whole):
            return False
        reshapes = node.target in (aten.reshape.default, aten._unsafe_view.default)
        view = aten.view.default if reshapes else node.target
        region = view(source.region, *fakes(node.args[1:]), **fakes(node.kwargs))
        place = replace(source, region=region, covers_from=source.writes)
        if isinstance(region, Tensor) and isinstance(source.region, Tensor):
            if statically_known_true(_bytes(region) == _bytes(source.region)):
                place = replace(place, covers_from=source.covers_from)
            if region.itemsize != source.region.itemsize:
                place = replace(place, resized=True)
        self._places[node] = place
        return True

    def _follow_scatter(self, node: Node, target: _Place) -> bool:
        region = target.region
        if node.target in _INDEXED:
            indices, values = node.args[1:3]
            if not self._can_index(node, region) or any(x in self._places for x in indices):
                return False
        else:
            values = node.args[1]
            for view in node.args[2]:
                if view.target.overloadpacket not in _PLAIN_VIEWS:
                    return False
                region = view.target(region, *fakes(view.args), **fakes(view.kwargs))
            if part := self._places.get(values):  # An updated slice is put back where it is.
                self._places[node] = replace(target, writes=part.writes)
                in_step = self._is_current(part) and part.covers_from <= target.writes
                return in_step and same_elements(part.region, region)
        if values in self._places or not self._is_current(target) or self._read_resized:
            return False
        retyped = region.dtype != self._whole.dtype
        if retyped and not _can_reinterpret(values, region, self._whole.dtype):
            return False
        self._is_through_view |= retyped or (node.target in _INDEXED and is_view(node.args[0]))
        self._writes[node] = self._in_own_dtype(region)
        self._places[node] = replace(target, writes=len(self._writes))
        return True

    def _can_index(self, node: Node, region: Tensor) -> bool:
        indices = fakes(node.args[1])
        if any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in indices):
            return False
        if region.dtype != self._whole.dtype and _accumulates(node):
            return False
        takes_whole_rows = len(indices) < region.ndim or indices[-1] is None
        return takes_whole_rows or region.itemsize == self._whole.itemsize

    def _in_own_dtype(self, region: Tensor) -> Tensor:
        with V.fake_mode:
            return region if region.dtype == self._whole.dtype else region.view(self._whole.dtype)

    def make_in_place(self) -> None:
        graph = self._input.graph
        graph.erase_node(self._final_copy)
        for node, region in self._writes.items():
            self._write(node, region)
        values = [x for node in self._writes for x in node.all_input_nodes if is_view(x)]
        for node, place in reversed(self._places.items()):
            if node.users and place.writes:
                node.replace_all_uses_with(self._read(node, place.region))
            if not node.users and node is not self._input:
                graph.erase_node(node)
        for view in dict.fromkeys(values):
            if not view.users and view not in self._places:
                graph.erase_node(view)

    def _write(self, node: Node, region: Tensor) -> None:
        values = node.args[2 if node.target in _INDEXED else 1]
        if values.meta["val"].dtype != region.dtype and node.meta["val"].dtype != region.dtype:
            values = _reinterpreted(node, values, region)
        target = self._view(node, region)
        if node.target in _INDEXED:
            arguments = target, node.args[1], values, _accumulates(node)
            insert_before(node, aten.index_put_.default, *arguments, value=region)
        else:
            insert_before(node, aten.copy_.default, target, values, value=region)

    def _read(self, node: Node, region: Tensor) -> Node:
        view = self._view(node, self._in_own_dtype(region))
        if region.dtype == self._whole.dtype:
            return view
        return insert_before(node, aten.view.dtype, view, region.dtype)

    def _view(self, place: Node, region: Tensor) -> Node:
        size, stride = (list(map(_expr, x)) for x in (region.shape, region.stride()))
        offset = _expr(region.storage_offset() - self._whole.storage_offset())

        def input_region(whole: Box) -> Box:
            storage, old = ir.as_storage_and_layout(whole)
            layout = ir.FixedLayout(old.device, old.dtype, size, stride, old.offset + offset)
            return ir.TensorBox(ir.ReinterpretView(data=storage, layout=layout))

        return insert_before(place, _as_lowering(input_region), self._input, value=region)


def _reinterpreted(place: Node, values: Any, region: Tensor) -> Node:
    old = values.meta["val"]
    if values.target is aten.view.dtype:
        original = values.args[0].meta["val"]
        same_rows = statically_known_true(sym_eq(original.shape[-1:], region.shape[-1:]))
        if original.dtype == region.dtype and same_rows:
            return values.args[0]
    if old.itemsize == region.itemsize:
        return insert_before(place, aten.view.dtype, values, region.dtype)
    width = _expr(region.shape[-1] * region.itemsize // old.itemsize)

    def reinterpret_rows(rows: Box) -> Box:
        rows = lowering.expand(rows, [*rows.get_size()[:-1], width])
        if old.itemsize < region.itemsize:  # A wider dtype needs aligned memory.
            rows = lowering.clone(rows)
        return lowering.to_dtype_bitcast(ir.ExternKernel.require_contiguous(rows), region.dtype)

    with V.fake_mode:
        value = region.new_empty((*old.shape[:-1], region.shape[-1]))
    return insert_before(place, _as_lowering(reinterpret_rows), values, value=value)


def _can_reinterpret(values: Node, region: Tensor, dtype: torch.dtype) -> bool:
    value = values.meta["val"]
    is_constant = values.target is aten.full.default and value.itemsize == dtype.itemsize
    return (
        value.dtype == region.dtype
        and (value.device == region.device or is_constant)
        and not any(x.is_complex or x == torch.bool for x in (value.dtype, dtype))
    )


def _as_lowering(function: Any) -> Any:
    """Mark `function` so that Inductor calls it with IR, and sizes need no nodes of their own."""
    function._inductor_lowering_function = True
    return function


def _is_scatter(node: Node) -> bool:
    return node.target in _INDEXED or node.target is reinplace._generalized_scatter


def _may_write_or_alias(node: Node, read: list[Node]) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        if node.target is aten.copy_.default:
            return node.args[0] in read
        storage = get_node_storage(node)
        aliases = storage is not None and storage in map(get_node_storage, read)
        return aliases or node.target._schema.is_mutable
    # A functionalised call is pure, and stock clones a view of an input before writing to it.
    return "functional" not in getattr(node.target, "__name__", "") and not _is_scatter(node)


def _accumulates(node: Node) -> bool:
    return bool(node.args[3] if len(node.args) > 3 else node.kwargs.get("accumulate"))


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize


def _expr(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
