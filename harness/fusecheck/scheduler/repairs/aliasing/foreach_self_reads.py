"""An in-place foreach op reads what it is overwriting.

Defect: `torch._foreach_add_(ms, [m.t() * 0.5 for m in ms])` is silently wrong. So is any operand
that is computed from a shifted, flipped or gathered target, or from another tensor of the list.

Cause: the operand is inlined into the kernel, and the kernel writes straight into its targets.

Fix: compute such an operand before the op begins.

Safe because: eager has the operand in memory too. An operand that reads its own target only at the
element that is written, as weight decay does, stays inlined.

Upstream: pytorch#198033.
"""

from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.fx import Node

from ...compat.protocols import Box, Dep
from ...failures import fired
from ...lowerings.table import lowered, lowers

aten = torch.ops.aten


@lowers(lowering.inplace_foreach_ops)
def lower(node: Node, targets: list[Box], *operands: Any, **options: Any) -> Any:
    own_reads = [_reads(target) for target in targets]
    overwritten = {read.name for reads in own_reads for read in reads}
    stored = []

    def safe(operand: Any, harmless: set[Dep]) -> Any:
        if not isinstance(operand, ir.TensorBox) or overwritten.isdisjoint(
            operand.get_read_names()
        ):
            return operand
        if all(read.name not in overwritten or read in harmless for read in _reads(operand)):
            return operand
        stored.append(copy := lowered(aten.clone, operand))
        copy.realize()
        V.graph.no_fuse_buffer_names.add(copy.get_name())
        return copy

    separated = [
        [*map(safe, operand, own_reads)]
        if isinstance(operand, list | tuple)
        else safe(operand, set())
        for operand in operands
    ]
    if not stored:
        return None
    fired(__name__)
    return lowered(node.target, targets, *separated, **options)


def _reads(tensor: Box) -> set[Dep]:
    """What `tensor` reads for each element, in a form that compares between equal shapes."""
    elementwise = ir.Pointwise(
        device=tensor.get_device(),
        dtype=tensor.get_dtype(),
        inner_fn=tensor.make_loader(),
        ranges=list(tensor.get_size()),
    )
    return set(elementwise.get_reads())
