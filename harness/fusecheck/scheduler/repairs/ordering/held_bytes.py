"""Inductor's estimate of the bytes held at each kernel, without what is never allocated."""

from collections.abc import Iterator, Sequence

from torch._inductor import config
from torch._inductor.dependencies import MemoryDep
from torch._inductor.virtualized import V

from ...blocks.kernels import stored_by
from ...compat.protocols import Snode
from ...fusion.draft import is_candidate


class HeldBytes:
    """Inductor also charges a kernel for results that stay in registers or overwrite an input."""

    def __init__(self, nodes: Sequence[Snode]) -> None:
        self._stored = {x: stored_by(x.get_nodes()) for x in nodes if is_candidate(x)}

    def corrected(self, order: Sequence[Snode], estimates: Sequence[int]) -> list[int]:
        last_readers = {dep.name: node for node in order for dep in node.read_writes.reads}
        for name in V.graph.get_output_names():
            last_readers.pop(name, None)

        def never_allocated(node: Snode) -> int:
            if node not in self._stored:
                return 0
            names = node.get_buffer_names() - self._stored[node]
            dying = {x.name for x in node.read_writes.reads if last_readers.get(x.name) is node}
            names |= {*_written_in_place(node, self._stored[node], dying)}
            return sum(x.mpi_buffer.size_alloc for x in node.get_outputs() if x.get_name() in names)

        return [size - never_allocated(x) for x, size in zip(order, estimates, strict=False)]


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
