"""Kernels run in an order that holds a whole activation more than another order would.

Defect: the backward of a linear layer can allocate its input's gradient before the weight's
gradient has freed the saved input, although Inductor has considered the reverse order.

Cause: Inductor picks among a few orders by their estimated peak. It charges a fused kernel for
results that never leave registers or that overwrite an input, so that kernel seems to be the peak
of every order, and hides the real one.

Fix: take those results out of the estimate, and pick again.

Safe because: each order is one of Inductor's own. Its choice stands unless another saves a fiftieth
of the peak and over 1 MiB, and in any graph with a collective, whose overlap depends on the order.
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

_LEAST_SAVING = 0.02
_tried: ContextVar[list[tuple[list[Snode], list[int]]]] = ContextVar("tried")
"""Each order, with Inductor's estimate of the bytes at each step."""


def note_order(stock: Callable[..., Any], order: list[Snode], *tables: Any, **options: Any) -> Any:
    found = stock(order, *tables, **options)
    _tried.get([]).append((order, found[1]))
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
    peaks = [(_peak(order, held, stored), order) for order, held in tried]
    stocks = next((peak for peak, order in peaks if order is chosen), 0)
    lowest, best = min(peaks, key=lambda pair: pair[0])
    if stocks - lowest <= max(_LEAST_SAVING * stocks, NOT_WORTH_A_LAUNCH):
        return chosen
    fired(__name__)
    return best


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
