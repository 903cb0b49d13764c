"""Adding terms by index into a table of zeros, which several fixes do in a table of their own."""

from collections.abc import Collection, Sequence

import sympy
import torch
from torch._inductor import inductor_prims, ir
from torch._inductor.virtualized import V, ops
from torch.fx import Node

from ..compat.protocols import Box
from ..compat.releases import size_estimate
from ..rounding import settled
from .table import lowered

aten = torch.ops.aten
IN_PLACE = {
    aten.index_put.default: aten.index_put_,
    aten.index_put_.default: aten.index_put_,
    aten._unsafe_index_put.default: inductor_prims._unsafe_index_put_,
    inductor_prims._unsafe_index_put_: inductor_prims._unsafe_index_put_,
}
MASKED = aten._unsafe_masked_index_put_accumulate.default
"""Newer releases use this op for an embedding's gradient."""
_COPYING = (aten.index_put.default, aten._unsafe_index_put.default, MASKED)


def is_new_table(node: Node, dtypes: Collection[torch.dtype]) -> bool:
    """Whether `node` adds with atomics into GPU zeros that nothing can have written to."""
    zeros, value = node.args[0], node.meta["val"]
    is_new = isinstance(zeros, Node) and zeros.target is aten.full.default
    is_new = is_new and all(user.target in _COPYING for user in zeros.users if user < node)
    is_atomic = not torch.are_deterministic_algorithms_enabled()
    return is_new and zeros.args[1] == 0 and value.is_cuda and value.dtype in dtypes and is_atomic


def terms_per_entry(table: Box, indices: Sequence[Box | None], terms: Box) -> int:
    """How many terms go into each entry of the table, at the usual sizes.

    The result is 0 unless all tensors are on one device and the indices are integers.
    """
    if any(x.get_device() != table.get_device() for x in (*indices, terms) if x is not None):
        return 0
    kinds = {index.get_dtype() for index in indices if index is not None}
    entries, added = (
        size_estimate(V.graph.sizevars, sympy.sympify(x.get_numel())) for x in (table, terms)
    )
    return added // entries if entries and kinds <= {torch.int32, torch.int64} else 0


def as_result(node: Node, table: Box, sums: Box) -> Box:
    """Turn the float32 `sums` into the result that `node` would have left in `table`."""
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
