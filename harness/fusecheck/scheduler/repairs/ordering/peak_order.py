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

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from torch._inductor import config
from torch._inductor.dependencies import MemoryDep
from torch._inductor.utils import contains_collective
from torch._inductor.virtualized import V

from ...blocks.kernels import stored_by
from ...compat.protocols import Snode
from ...failures import fired
from ...fusion.draft import is_candidate
from ...fx import NOT_WORTH_A_LAUNCH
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
    stored = {node: stored_by(node.get_nodes()) for node in nodes if is_candidate(node)}
    peaks = [(_peak(order, held, stored), order) for order, held, _ in tried]
    peak, best = next((x for x in peaks if x[1] is chosen), (0, chosen))
    if _saves(peak, (lowest := min(peaks, key=lambda pair: pair[0]))[0], _LEAST_SAVING):
        peak, best = lowest
    ours, estimate = freeing_first(allocating_last(best)), tried[-1][2]
    if _saves(peak, _peak(ours, estimate(ours)[1], stored), _LEAST_SAVING_OF_OURS):
        best = ours
    if best is not chosen:
        fired(__name__)
    return best


def _saves(before: int, after: int, share: float) -> bool:
    return before - after > max(share * before, NOT_WORTH_A_LAUNCH)


def _peak(order: Sequence[Snode], held: Sequence[int], stored: dict[Snode, set[str]]) -> int:
    last_readers = {dep.name: node for node in order for dep in node.read_writes.reads}
    for name in V.graph.get_output_names():
        last_readers.pop(name, None)

    def never_allocated(node: Snode) -> int:
        if node not in stored:
            return 0
        names = node.get_buffer_names() - stored[node]
        dying = {x.name for x in node.read_writes.reads if last_readers.get(x.name) is node}
        names |= {*_written_in_place(node, stored[node], dying)}
        return sum(x.mpi_buffer.size_alloc for x in node.get_outputs() if x.get_name() in names)

    return max(size - never_allocated(node) for node, size in zip(order, held, strict=False))


def _written_in_place(node: Snode, stored: set[str], dying: set[str]) -> Iterator[str]:
    scheduler, graph = node.scheduler, V.graph
    free = {x for x in dying if x in scheduler.name_to_buf or x in scheduler.name_to_donated_buffer}
    for part in node.get_nodes() if config.inplace_buffers else ():
        # Other dependencies only order kernels, and may name a buffer that holds no tensor.
        reads = [x for x in part.read_writes.reads if isinstance(x, MemoryDep)]
        for write in (x for x in part.read_writes.writes if x.name in stored):
            for read in (x for x in reads if x.name in free):
                is_alike = graph.get_dtype(read.name) == graph.get_dtype(write.name)
                if is_alike and read.rename({read.name: write.name}) == write:
                    free.remove(read.name)
                    yield write.name
                    break
