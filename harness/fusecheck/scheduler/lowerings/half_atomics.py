"""Many 16-bit terms that are added into a small table take a hundred times too long.

Defect: the gradient of a table that is read by index, such as the relative position bias of BEiT
and Swin, can take longer than the rest of the backward.

Cause: Inductor adds the terms with 16-bit atomics. Unless a thread has neighbouring ones, each is a
compare-and-swap loop, which starts again whenever another thread was first.

Fix: add into a float32 table, and round once.

Safe because: the terms are the same, and the sum is nearer to the exact one. It applies only if
there are several terms for each entry, so the wider table is smaller than they are.

Limit: terms that lie in rows like the table's are added in vectors, and stay stock's. So does a
bf16 table on torch 2.8 and 2.9 or before Hopper, where stock calls eager's deterministic kernel.
"""

from collections.abc import Sequence

import sympy
import torch
from torch._inductor import inductor_prims, ir
from torch._inductor.utils import needs_fallback_due_to_atomic_add_limitations
from torch._inductor.virtualized import V, ops
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..compat.protocols import Box
from ..compat.releases import size_estimate
from ..failures import fired
from ..fx import fakes
from ..rounding import settled
from .table import lowered, lowers

aten, prims = torch.ops.aten, torch.ops.prims
_IN_PLACE = {
    aten.index_put.default: aten.index_put_,
    aten.index_put_.default: aten.index_put_,
    aten._unsafe_index_put.default: inductor_prims._unsafe_index_put_,
    inductor_prims._unsafe_index_put_: inductor_prims._unsafe_index_put_,
}
_COPYING = (aten.index_put.default, aten._unsafe_index_put.default)
_TERMS_PER_ENTRY = 4


@lowers(_IN_PLACE)
def lower(
    node: Node, table: Box, indices: Sequence[Box | None], terms: Box, accumulate: bool = False
) -> Box | None:
    if not (accumulate and _is_new_table(node) and _is_crowded(table, indices, terms)):
        return None
    if _adds_vectors(node) or needs_fallback_due_to_atomic_add_limitations(table.get_dtype()):
        return None
    fired(__name__)
    sums = lowered(aten.full, table.get_size(), 0, dtype=torch.float32, device=table.get_device())
    wide = lowered(prims.convert_element_type, terms, torch.float32)
    sums = lowered(_IN_PLACE[node.target], sums, indices, wide, True)
    dtype, sum_at = table.get_dtype(), sums.make_loader()
    result = ir.Pointwise.create(
        device=table.get_device(),
        dtype=dtype,
        inner_fn=lambda at: settled(ops, sum_at(at), dtype),
        ranges=table.get_size(),
    )
    # In newer releases, what follows an op in place reads its operand, not its result.
    is_read_later = any(user > node for user in node.args[0].users)
    is_written = is_read_later and node.target not in _COPYING
    return lowered(aten.copy_, table, result) if is_written else result


def _is_new_table(node: Node) -> bool:
    """Whether it adds into 16-bit zeros on a GPU, which nothing can have written to."""
    zeros, value = node.args[0], node.meta["val"]
    is_new = isinstance(zeros, Node) and zeros.target is aten.full.default
    is_new = is_new and all(user.target in _COPYING for user in zeros.users if user < node)
    is_half = value.is_cuda and value.dtype in (torch.bfloat16, torch.float16)
    is_atomic = not torch.are_deterministic_algorithms_enabled()
    return is_new and zeros.args[1] == 0 and is_half and is_atomic


def _adds_vectors(node: Node) -> bool:
    table, indices, terms = fakes(node.args[:3])
    is_row = len(indices) < table.dim() or indices[-1] is None
    return is_row and terms.dim() > 0 and statically_known_true(terms.stride()[-1] == 1)


def _is_crowded(table: Box, indices: Sequence[Box | None], terms: Box) -> bool:
    if any(x.get_device() != table.get_device() for x in (*indices, terms) if x is not None):
        return False
    kinds = {index.get_dtype() for index in indices if index is not None}
    entries, added = (
        size_estimate(V.graph.sizevars, sympy.sympify(x.get_numel())) for x in (table, terms)
    )
    return kinds <= {torch.int32, torch.int64} and added >= _TERMS_PER_ENTRY * entries > 0
