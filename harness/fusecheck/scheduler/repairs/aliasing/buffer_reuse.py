"""An op that mutates several inputs keeps all of them from being reused.

Defect: with an in-place `add_rms_norm_(x, residual)` in every layer, each layer allocates a new
buffer and none is freed before the last layer.

Cause: the op's missing result counts as an alias of every mutated input. Aliases share one list of
users, so each layer's `x` inherits the users of `residual`, which lives to the end.

Fix: reuse the buffers of an op that mutates several inputs and returns nothing.

Safe because: a result that does not exist has no memory to share. Each mutation is still ordered by
its own record, and inputs that do alias each other are joined by the op that made them so.
"""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

from torch._inductor.ir import NoneLayout

from ...compat.protocols import Buffer, Schedule
from ...failures import fired

_finding_users: WeakSet[Any] = WeakSet()


def find_users(stock: Callable[..., None], scheduler: Schedule) -> None:
    _finding_users.add(scheduler)
    try:
        stock(scheduler)
    finally:
        _finding_users.discard(scheduler)


def true_aliases(names: Sequence[str], buffer: Buffer) -> Sequence[str]:
    joins_inputs = len(names) > 1 and isinstance(buffer.node.layout, NoneLayout)
    if not (joins_inputs and buffer.scheduler in _finding_users):
        return names
    fired(__name__)
    return ()
