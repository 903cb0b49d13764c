"""One compiled graph as plain data."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch.distributed as dist
from torch._inductor import ir
from torch._inductor.virtualized import V

from ..outputcode.importer import kernel_kind
from ..outputcode.module import OutputModule
from ..outputcode.walk import Call, walk
from ..plan import Graph, Launch, Op
from .misses import RefusalLog, find_misses
from .provenance import Provenance
from .schedule import ScheduledLaunch
from .sizes import Sizes
from .traffic import bytes_moved, results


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
            launches.append(
                Launch(
                    kind=step.kind,
                    ops=_op_names(step, [dataflow[i] for i in computes]),
                    bytes=bytes_moved(step, sizes),
                    size=_size(step, sizes),
                    name=step.name,
                    code=text,
                    computes=computes,
                    group=_group(step),
                )
            )
    phase = "backward" if graph.is_backward else "inference" if graph.is_inference else "forward"
    described = Graph(
        phase, launches, run.allocations, run.peak_bytes, code=code, dataflow=dataflow
    )
    described.missed = find_misses(described, steps, sizes, refusals)
    return described


def _op_names(step: ScheduledLaunch, ops: Sequence[Op]) -> list[str]:
    if step.kind == "extern" and step.finishes is not None:
        return [step.name]
    if step.finishes is not None:
        finished = (kind if kind == "sum" else f"a{kind}" for kind in step.fused.column_reductions)
        return sorted({*finished, *(op.names[0] for op in ops)})
    return sorted({op.names[0] for op in ops}) or ["copy"]


def _size(step: ScheduledLaunch, sizes: Sizes) -> str:
    if step.finishes is not None:
        return sizes.text(step.finishes.fused.group[1][1:])
    if step.kind in ("extern", "collective"):
        return ", ".join(dict.fromkeys(sizes.text(part.get_size()) for part in results(step)))
    nodes = step.nodes if step.kind in ("combo", "cpp") else [step.fused]
    if step.kind == "pointwise" or (step.kind == "reduction" and step.fused.is_foreach()):
        nodes = sorted(step.nodes, key=lambda node: not node.is_reduction())[:1] or nodes
    return ", ".join(dict.fromkeys(_loops(node, sizes) for node in nodes))


def _loops(node: Any, sizes: Sizes) -> str:
    outer, reduced, *_ = (
        sympy.prod(part) if isinstance(part, Sequence) else part for part in node.group[1]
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


def _group(step: ScheduledLaunch) -> list[int] | None:
    if step.kind != "collective" or not dist.is_initialized():
        return None
    operation = step.nodes[0].node
    for value in (*operation.constant_args, *operation.kwargs.values()):
        if isinstance(value, str):
            try:
                group = dist.distributed_c10d._resolve_process_group(value)
            except (RuntimeError, ValueError):
                continue
            return list(dist.get_process_group_ranks(group))
    return None
