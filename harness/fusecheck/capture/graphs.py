"""One compiled graph as plain data."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves

from ..outputcode.importer import kernel_kind
from ..outputcode.module import OutputModule
from ..outputcode.walk import Call, Walk, walk
from ..plan import Graph, Launch, Op
from ..plan.model import LiveBuffers
from ..scheduler.blocks.node import BlockNode, loops_of
from .access import access_patterns, passes_in
from .collectives import group_among, reduce_op_among
from .costs import add_estimate, copy_rate, price
from .dtypes import dtype_names, dtypes_of
from .misses import RefusalLog, find_misses
from .provenance import Provenance, source_line
from .schedule import ScheduledLaunch
from .sizes import Sizes
from .traffic import bytes_moved, results

_LINES_AT_PEAK = 10


def describe_graph(
    graph: Any,
    steps: Sequence[ScheduledLaunch],
    code: str,
    provenance: Provenance,
    refusals: RefusalLog,
    parameters: Mapping[str, int],
) -> Graph:
    sizes, module = Sizes(graph, parameters), OutputModule(code)
    computed = [
        set().union(*(provenance.computed_by(step.graph, node.node) for node in step.nodes))
        for step in steps
    ]
    for step in steps:
        step.creators = {node: provenance.creator(step.graph, node.node) for node in step.nodes}
    dataflow, positions = provenance.describe(computed)
    run = walk(module, sizes.symbols, dict(_returned_buffers(steps, sizes)))
    launches = []
    for step, nodes, text in zip(steps, computed, _codes(steps, module, run.calls), strict=True):
        if step.kind == "extern" and step.name in module.kernels:  # The user's own Triton kernel.
            for node in nodes:
                dataflow[positions[node]].names.insert(0, re.sub(r"_\d+$", "", step.name))
        if step.kind == "combo":  # A group of one comes out as an ordinary kernel.
            step.kind = kernel_kind(step.name, text) or step.kind
        computes = sorted(positions[node] for node in nodes)
        with V.set_graph_handler(step.graph):
            moved, untouched = bytes_moved(step, sizes)
            ops = _op_names(step, [dataflow[i] for i in computes])
            launch = Launch(step.kind, ops, moved, _size(step, sizes), step.name, text, computes)
            launch.untouched_bytes = untouched
            is_gpu_matmul = launch.is_matmul and "cuda" in step.graph.device_types
            launch.dtypes = dtype_names(dtypes_of(nodes) or _stored_dtypes(step), is_gpu_matmul)
            if step.kind == "collective":
                _describe_collective(launch, step)
            elif launch.is_kernel and step.kind != "template" and step.finishes is None:
                launch.access = access_patterns(step, sizes)
                launch.passes = 1 if step.kind == "cpp" else passes_in(text)
            add_estimate(launch, step, sizes)
        launches.append(launch)
    phase = "backward" if graph.is_backward else "inference" if graph.is_inference else "forward"
    described = Graph(
        phase, launches, run.allocations, run.peak_bytes, code=code, dataflow=dataflow
    )
    described.copy_rate = copy_rate() if any(x.microseconds for x in launches) else None
    described.at_peak = _alive_at_peak(run, provenance, graph)
    described.missed = find_misses(described, steps, sizes, refusals)
    for miss in described.missed:
        price(miss, launches, steps)
    return described


def _stored_dtypes(step: ScheduledLaunch) -> set[torch.dtype]:
    """For a launch that computes none of the graph's ops, such as a copy."""
    if step.finishes is not None:
        return {torch.float32}
    outputs = (output.node for node in step.nodes for output in node.get_outputs())
    return {x.get_dtype() for x in outputs if isinstance(x.get_output_spec(), ir.Layout)}


def _op_names(step: ScheduledLaunch, ops: Sequence[Op]) -> list[str]:
    if step.kind == "extern" and step.finishes is not None:
        return [step.name]
    if step.finishes is not None:
        finished = (kind if kind == "sum" else f"a{kind}" for kind in step.fused.column_reductions)
        return sorted({*finished, *(op.names[0] for op in ops)})
    return sorted({op.names[0] for op in ops}) or ["copy"]


def _size(step: ScheduledLaunch, sizes: Sizes) -> str:
    if step.finishes is not None:
        rows, row = step.finishes.fused.group[1][:2]
        return sizes.text([row if step.finishes.kind == "mix_order" else rows])
    if step.kind in ("extern", "collective"):
        return ", ".join(dict.fromkeys(sizes.text(part.get_size()) for part in results(step)))
    if step.kind == "combo" and isinstance(step.fused, BlockNode):
        loops = (loops_of(tiling.program) for tiling in step.fused.kernels.launches[0])
        return ", ".join(dict.fromkeys(_loops(each, sizes) for each in loops))
    nodes = step.nodes if step.kind in ("combo", "cpp") else [step.fused]
    if step.kind == "pointwise" or (step.kind == "reduction" and step.fused.is_foreach()):
        nodes = sorted(step.nodes, key=lambda node: not node.is_reduction())[:1] or nodes
    return ", ".join(dict.fromkeys(_loops(node.group[1], sizes) for node in nodes))


def _loops(loops: Any, sizes: Sizes) -> str:
    outer, reduced, *_ = (
        sympy.prod(part) if isinstance(part, Sequence) else part for part in loops
    )
    return sizes.text([outer] if reduced == 1 else [outer, reduced])


def _returned_buffers(steps: Sequence[ScheduledLaunch], sizes: Sizes) -> Iterator[tuple[str, int]]:
    for step in steps:
        if step.kind in ("extern", "collective") and step.nodes:
            operation = step.nodes[0].node
            if not operation.get_inputs_that_alias_output() or _returns_new_tensors(operation):
                for result in results(step):
                    if isinstance(result, ir.ExternKernel):
                        yield result.get_name(), sizes.bytes_of(result)


def _returns_new_tensors(operation: Any) -> bool:
    schema = getattr(operation.op_overload, "_schema", None)
    return schema is not None and all(value.alias_info is None for value in schema.returns)


def _codes(
    steps: Sequence[ScheduledLaunch], module: OutputModule, calls: Sequence[Call]
) -> Iterator[str]:
    after = 0
    for step in steps:
        later = range(after, len(calls))
        at = next((i for i in later if _calls(calls[i].callee, step.name)), None)
        after = after if at is None else at + 1
        yield module.kernels.get(step.name) or ("" if at is None else calls[at].text)


def _calls(callee_name: str, step_name: str) -> bool:
    return callee_name.removesuffix(".run") == step_name or f".{step_name}" in callee_name


def _describe_collective(launch: Launch, step: ScheduledLaunch) -> None:
    operation = step.nodes[0].node
    objects = (getattr(x, "value", None) for x in tree_leaves(operation.inputs))
    arguments = [*operation.constant_args, *operation.kwargs.values(), *objects]
    launch.group, launch.reduce_op = group_among(arguments), reduce_op_among(arguments)
    launch.wait = step.wait


def _alive_at_peak(run: Walk, provenance: Provenance, graph: Any) -> list[LiveBuffers]:
    """By the line that made each. A buffer that is only allocated, as for a `cat`, has one too."""
    lines: dict[str | None, LiveBuffers] = {}
    for name, size in run.at_peak:
        buffer = graph.name_to_buffer.get(name)
        operation = buffer.get_defining_op() if buffer else None
        has_name = operation is not None and operation.operation_name
        node = provenance.creator(graph, operation) if has_name else None
        node = node or next(iter(getattr(buffer, "origins", ())), None)
        source = source_line(node) if node else None
        live = lines.setdefault(source, LiveBuffers([], 0, source))
        live.names.append(name)
        live.bytes += size
    return sorted(lines.values(), key=lambda live: -live.bytes)[:_LINES_AT_PEAK]
