"""The ops of a chunk that Inductor must leave as calls."""

import torch
from torch import Tensor
from torch._inductor.lowering import fallback_handler
from torch.fx import Node

from ..compat.protocols import Box
from ..lowerings.table import lowers


@torch.library.custom_op("fusecheck::addmm_float32_", mutates_args=["total"])
def _add_in_place(total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
    if left.dtype == total.dtype or not total.is_cuda:
        total.addmm_(left.float(), right.float(), beta=beta)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)


@torch.library.custom_op("fusecheck::addmm_float32", mutates_args=[])
def _added(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    result = _result(total, left, right) if total is None else total.clone()
    _add_in_place(result, left, right, int(total is not None))
    return result


@_added.register_fake
def _result(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1], dtype=torch.float32)


@torch.library.custom_op("fusecheck::gather", mutates_args=[])
def _gather(rows: Tensor, index: Tensor) -> Tensor:
    return rows.gather(1, index)


@torch.library.custom_op("fusecheck::arange", mutates_args=[])
def _arange(start: int, length: int, after: Tensor) -> Tensor:
    return torch.arange(start, start + length, device=after.device)


_arange.register_fake(lambda start, length, after: after.new_empty(length, dtype=torch.int64))
ARANGE = torch.ops.fusecheck.arange.default
"""Inductor would write each chunk's start into its kernels, and so compile them for every chunk."""
_gather.register_fake(lambda rows, index: rows.new_empty(index.shape))
PICK = torch.ops.fusecheck.gather.default
"""Inductor would fuse its own gather into the last user, and keep the logits until then."""
ADD_PRODUCT = torch.ops.fusecheck.addmm_float32.default
"""`total + left @ right` in float32, as one matmul over all chunks would add them.

The first chunk has no total.
"""


@lowers([ADD_PRODUCT])
def lower(node: Node, total: Box | None, left: Box, right: Box) -> Box | None:
    """Add into the total in place, if this is its last use."""
    before = node.args[0]
    if total is None or before.target is not ADD_PRODUCT or any(x > node for x in before.users):
        return None
    add = torch.ops.fusecheck.addmm_float32_.default
    fallback_handler(add, add_to_fallback_set=False)(total, left, right, 1)
    return total
