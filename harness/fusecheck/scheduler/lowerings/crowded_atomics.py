"""Thousands of terms for each entry of a small table wait for each other.

Defect: the gradient of T5's position bias, which has 32 rows, takes several times as long as the
softmax's backward before it.

Cause: Inductor adds each term with an atomic, and the GPU does those on one address in turn.

Fix: neighbouring terms go into different float32 copies of the table, which are then summed.

Safe because: the terms are the same, and atomics add them in no fixed order anyway. The copies are
far smaller than the terms.

Limit: it takes tables of a static size that are indexed along their first dimensions, with 2048
terms for an entry.
"""

from collections.abc import Callable, Sequence
from itertools import dropwhile

import sympy
import torch
from torch._inductor import ir
from torch._inductor.utils import needs_fallback_due_to_atomic_add_limitations
from torch._inductor.virtualized import V, ops
from torch.fx import Node
from torch.utils._sympy.functions import ModularIndexing

from ..compat.protocols import Box, Element
from ..compat.releases import size_estimate
from ..failures import fired
from .accumulation import IN_PLACE, MASKED, as_result, is_new_table, terms_per_entry
from .table import lowered, lowers

aten, prims = torch.ops.aten, torch.ops.prims
_TERMS_IN_A_COPY, _LEAST_COPIES, _MOST_COPIES = 256, 8, 128
Indices = Sequence[Box | None]


@lowers(IN_PLACE)
def lower(
    node: Node, table: Box, indices: Indices, terms: Box, accumulate: bool = False
) -> Box | None:
    def add(sums: Box, places: Indices, wide: Box) -> Box:
        return lowered(IN_PLACE[node.target], sums, places, wide, True)

    return _through_copies(node, table, indices, terms, add) if accumulate else None


@lowers([MASKED])
def lower_masked(node: Node, table: Box, mask: Box, indices: Indices, terms: Box) -> Box | None:
    def add(sums: Box, places: Indices, wide: Box) -> Box:
        return lowered(MASKED, sums, mask, places, wide)

    return _through_copies(node, table, indices, terms, add)


def _through_copies(
    node: Node, table: Box, indices: Indices, terms: Box, add: Callable[[Box, Indices, Box], Box]
) -> Box | None:
    given = [index for index in indices if index is not None]
    is_leading = all(index is None for index in dropwhile(lambda x: x is not None, indices))
    if not (
        given and is_leading and is_new_table(node, (torch.float32, torch.bfloat16, torch.half))
    ):
        return None
    if not sympy.sympify(table.get_numel()).is_Integer:
        return None  # The copies of a dynamic table could outgrow the terms.
    crowd = terms_per_entry(table, indices, terms) // _TERMS_IN_A_COPY
    if crowd < _LEAST_COPIES or needs_fallback_due_to_atomic_add_limitations(table.get_dtype()):
        return None
    fired(__name__)
    copies = min(_MOST_COPIES, 1 << (crowd.bit_length() - 1))
    shape = [copies, *table.get_size()]
    sums = lowered(aten.full, shape, 0, dtype=torch.float32, device=table.get_device())
    wide = lowered(prims.convert_element_type, terms, torch.float32)
    largest = max(given, key=lambda x: size_estimate(V.graph.sizevars, sympy.S(x.get_numel())))
    sums = add(sums, [_copy_for(largest, copies), *indices], wide)
    return as_result(node, table, lowered(aten.sum.dim_IntList, sums, [0]))


def _copy_for(index: Box, copies: int) -> Box:
    strides = ir.FlexibleLayout.contiguous_strides(index.get_size())

    def copy_at(at: list[sympy.Expr]) -> Element:
        place = sum((i * step for i, step in zip(at, strides, strict=True)), sympy.S.Zero)
        return ops.index_expr(ModularIndexing(place, 1, copies), torch.int64)

    return ir.Pointwise.create(
        device=index.get_device(), dtype=torch.int64, inner_fn=copy_at, ranges=index.get_size()
    )
