"""Foreach ops with reductions between them fail to compile.

Defect: foreach ops with reductions between them, as in an optimizer step that takes a norm per
tensor, fail to compile with a bare AssertionError. Older releases need
`loop_ordering_after_fusion=True` to show it.

Cause: to find shared data, the scheduler reorders the loops of a fused node member by member, and
asserts that each is a single node. A foreach node's members may be fused nodes.

Fix: do not try to reorder the loops of a foreach node whose members are themselves fused.

Safe because: reordering is optional, and we give the answer that stock gives for any node that it
cannot reorder. Stock either gives that answer too or raises.

Upstream: pytorch#176591.
"""

from collections.abc import Callable
from typing import Any

from torch._inductor.scheduler import SchedulerNode

from ...compat.protocols import Snode
from ...failures import fired


def reorder_if_flat(stock: Callable[..., bool], node: Snode, *args: Any, **kwargs: Any) -> bool:
    is_flat = all(isinstance(member, SchedulerNode) for member in node.snodes)
    if not is_flat:
        fired(__name__)
    return is_flat and stock(node, *args, **kwargs)
