"""Kernels run in an order that holds whole activations more than another order would.

Defect: the backward of a linear layer can allocate its input's gradient before the weight's
gradient has freed the saved input. If two batches go through the same checkpointed blocks, all
weights' gradients come last, and the backward holds three times eager's memory.

Cause: Inductor picks among a few orders by their estimated peak. It charges a fused kernel for
results that never leave registers or that overwrite an input, so that kernel seems to be the peak
of every order, and hides the real one. And each of its orders can allocate early and free late.

Fix: take those results out of the estimate, and pick again. Then try an order of our own, in which
kernels that free memory run as early as they can, and all others when they are needed.

Safe because: each order follows Inductor's own dependencies. Its choice stands unless another of
its orders saves a fiftieth of the peak, or ours a tenth, and over 1 MiB. It stands in any graph
with a collective, whose overlap depends on the order.

Upstream: pytorch#193193.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch._inductor.utils import contains_collective

from ...compat.protocols import Snode
from ...failures import fired
from ...fx import NOT_WORTH_A_LAUNCH
from .held_bytes import HeldBytes
from .orders import allocating_last, freeing_first

_LEAST_SAVING, _LEAST_SAVING_OF_OURS = 0.02, 0.1
Estimator = Callable[[list[Snode]], Any]
_tried: ContextVar[list[tuple[list[Snode], list[int], Estimator]]] = ContextVar("tried")
"""Each order, with Inductor's estimate of the bytes at each step, and what made that estimate."""


def note_order(stock: Callable[..., Any], order: list[Snode], *tables: Any, **options: Any) -> Any:
    found = stock(order, *tables, **options)
    _tried.get([]).append((order, found[1], lambda other: stock(other, *tables, **options)))
    return found


def choose_order(
    stock: Callable[..., list[Snode]], nodes: list[Snode], *args: Any, **kwargs: Any
) -> Any:
    token = _tried.set([])
    try:
        chosen, tried = stock(nodes, *args, **kwargs), _tried.get()
    finally:
        _tried.reset(token)
    if not nodes or len(tried) < 2 or any(map(contains_collective, nodes)):
        return chosen
    held = HeldBytes(nodes)
    peaks = [(max(held.corrected(order, sizes)), order) for order, sizes, _ in tried]
    peak, best = next((x for x in peaks if x[1] is chosen), (0, chosen))
    if _saves(peak, (lowest := min(peaks, key=lambda pair: pair[0]))[0], _LEAST_SAVING):
        peak, best = lowest
    ours, estimate = freeing_first(allocating_last(best)), tried[-1][2]
    if _saves(peak, max(held.corrected(ours, estimate(ours)[1])), _LEAST_SAVING_OF_OURS):
        best = ours
    if best is not chosen:
        fired(__name__)
    return best


def _saves(before: int, after: int, share: float) -> bool:
    return before - after > max(share * before, NOT_WORTH_A_LAUNCH)
