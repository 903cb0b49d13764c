"""One run of a compiled graph, as the tape takes it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ...plan import Graph
from ..arguments import VECTOR_BYTES
from ..memory.graphs import Buffers, GraphRun
from . import ops
from .origin import FOR_ALIGNMENT
from .watch import EagerWatch, current_stream


def run_graph(
    watch: EagerWatch,
    position: int,
    graph: Graph,
    buffers: Buffers,
    compiled: Any,
    inputs: list[Any],
    run: Callable[[], Any],
) -> Any:
    """Run a graph and record it. `run` empties `inputs`, and no reference may outlive that."""
    tape, stream = watch.tape, current_stream()
    if "cuda" in compiled.device_types:
        watch.note_gpu()
    tape.begin_launch()
    if not graph.cuda_graphs:
        _copy_unaligned(watch, [inputs[at] for at in compiled.inputs_to_check])
    given = [
        next(iter(tape.follow([x] * ops.is_dense(x), stream, None, False)), None) for x in inputs
    ]
    played = GraphRun(buffers, buffers.history_for(inputs), given)
    sizes = buffers.other_sizes(inputs)
    tape.add(position, stream, [*filter(None, given)], runs_model=True, sizes=sizes)
    outputs = run()
    if "cuda" in compiled.device_types:
        on_gpu = [x if ops.is_dense(x) and x.is_cuda else None for x in outputs or ()]
        played.play(tape.ledger, on_gpu, stream, partial(tape.use_workspace, stream=stream))
    else:
        for buffer in tape.follow(filter(ops.is_dense, outputs or ()), stream, None, is_new=True):
            buffer.is_computed |= buffer not in given
    return outputs


def _copy_unaligned(watch: EagerWatch, tensors: Sequence[Any]) -> None:
    """Record the copies that a graph compiled for aligned inputs makes of unaligned ones."""
    for tensor in filter(ops.is_dense, tensors):
        offset = tensor.storage_offset()
        if tensor.is_cuda and type(offset) is int and offset * tensor.element_size() % VECTOR_BYTES:
            launch = ops.plain_launch("eager", "clone", [tensor, tensor])
            launch.size = ops.size_of_results([tensor])
            launch.reason = FOR_ALIGNMENT
            watch.add_launch(launch, [tensor])
