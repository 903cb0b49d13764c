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

import torch
from torch._inductor.utils import needs_fallback_due_to_atomic_add_limitations
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..compat.protocols import Box
from ..failures import fired
from ..fx import fakes
from .accumulation import IN_PLACE, as_result, is_new_table, terms_per_entry
from .table import lowered, lowers

aten, prims = torch.ops.aten, torch.ops.prims
_TERMS_PER_ENTRY = 4


@lowers(IN_PLACE)
def lower(
    node: Node, table: Box, indices: Sequence[Box | None], terms: Box, accumulate: bool = False
) -> Box | None:
    if not (accumulate and is_new_table(node, (torch.bfloat16, torch.float16))):
        return None
    if terms_per_entry(table, indices, terms) < _TERMS_PER_ENTRY:
        return None
    if _adds_vectors(node) or needs_fallback_due_to_atomic_add_limitations(table.get_dtype()):
        return None
    fired(__name__)
    sums = lowered(aten.full, table.get_size(), 0, dtype=torch.float32, device=table.get_device())
    wide = lowered(prims.convert_element_type, terms, torch.float32)
    return as_result(node, table, lowered(IN_PLACE[node.target], sums, indices, wide, True))


def _adds_vectors(node: Node) -> bool:
    table, indices, terms = fakes(node.args[:3])
    is_row = len(indices) < table.dim() or indices[-1] is None
    return is_row and terms.dim() > 0 and statically_known_true(terms.stride()[-1] == 1)
