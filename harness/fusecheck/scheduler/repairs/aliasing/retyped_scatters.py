"""A write through a view in another dtype converts the values instead of storing their bits.

Defect: `pool.view(torch.int16)[slots] = keys` on a float16 pool silently stores the integers'
values, not their bits. With an fp8 pool, Triton rejects the kernel.

Cause: the scatter is made in place on the view. A view of the same width has no tensor of its own,
so the kernel gets the pool's pointer, and its store converts to the pool's dtype.

Fix: do not store values of one dtype through a pointer of another.

Safe because: the scatter stays pure, as it does before 2.13. `scatter_through_views` then makes it
in place in the pool's own dtype; without that fix, the pool is copied.
"""

import torch
from torch.fx import Node

from ...failures import fired
from ...fx import is_view


def can_write_through(stock_can: bool, whole: Node, result: Node, target: Node) -> bool:
    view = target
    while stock_can and is_view(view):
        source = view.args[0]
        if view.target is torch.ops.aten.view.dtype:
            old, new = source.meta["val"].dtype, view.meta["val"].dtype
            if old != new and old.itemsize == new.itemsize:
                fired(__name__)
                return False
        view = source
    return stock_can
