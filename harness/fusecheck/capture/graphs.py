"""One compiled graph as plain data."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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
from ..scheduler.blocks.branches import position_of
from ..scheduler.blocks.node import BlockNode, loops_of
from ..scheduler.blocks.program import estimate, supposing
from .access import access_patterns, passes_in
from .collectives import group_among, reduce_op_among
from .conditions import guards_of
from .costs import add_estimate, price_misses
from .dtypes import dtype_names, dtypes_of
from .listing import list_lowered
from .memory.graphs import Buffers
from .misses import RefusalLog, find_misses
from .provenance import Provenance, source_line
from .schedule import ScheduledLaunch, taken
from .sizes import Sizes
from .traffic import bytes_moved, results
from .traits import add_syncs, add_traits

_LINES_AT_PEAK = 10


@dataclass
class Described:
    graph: Graph
    buffers: Buffers
    outside_partitions: list[str]
    """The ops of the launches that Inductor keeps out of its CUDA graphs."""
    input_bytes: list[int]
    other: "Described | None" = None
    """The same graph on the other side of its branch on the number of tokens, if it has one."""
    is_for: Callable[[Sequence[Any]], bool] = lambda inputs: True
    """Whether the graph takes this side for these inputs."""


def describe_graph(graph: Any, steps: Sequence[ScheduledLaunch], *context: Any) -> Described:
    """`context` is what `_describe` takes after the sizes."""
    if not (few := next((step.branch[0] for step in steps if step.branch), None)):
        return _describe(graph, steps, {}, *context)
    is_few = estimate(few.size) <= few.most
    described = _describe(graph, taken(steps, is_few), {}, *context)
    with supposing(sizes := {few.size: few.most + is_few}):
        described.other = _describe(graph, taken(steps, not is_few), sizes, *context)
    position = position_of(graph, few.size)
    assert position is not None
    described.is_for = lambda inputs: (inputs[position] <= few.most) == is_few
    return described


def _describe(
    graph: Any,
    steps: Sequence[ScheduledLaunch],
    supposed: Mapping[sympy.Symbol, int],
    code: str,
    provenance: Provenance,
    refusals: RefusalLog,
    parameters: Mapping[str, int],
) -> Described:
    sizes, module = Sizes(graph, parameters, supposed), OutputModule(code)
    by_node = {x: provenance.computed_by(step.graph, x.node) for step in steps for x in step.nodes}
    computed = [set().union(*(by_node[node] for node in step.nodes)) for step in steps]
    for step in steps:
        step.creators = {node: provenance.creator(step.graph, node.node) for node in step.nodes}
    dataflow, positions, callers = provenance.describe(computed)
    returned = [*_returned_buffers(steps)]
    run = walk(module, sizes.symbols, {x.get_name(): sizes.bytes_of(x) for _, x in returned})
    launches, places = [], [*_places(steps, run.calls)]
    for step, nodes, at in zip(steps, computed, places, strict=True):
        text = module.kernels.get(step.name) or ("" if at is None else run.calls[at].text)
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
    described.callers = callers
    described.at_peak = _alive_at_peak(run, provenance, graph)
    last_ops = {node: max(map(positions.__getitem__, ops)) for node, ops in by_node.items() if ops}
    described.missed = find_misses(described, steps, sizes, refusals, last_ops)
    price_misses(described, steps)
    if any(miss.fixable for miss in described.missed):
        described.listing = _listing(graph, [*positions], last_ops.values(), provenance)
    # These come last, since they may give letters to further sizes.
    for launch, step in zip(launches, steps, strict=True):
        with V.set_graph_handler(step.graph):
            add_traits(launch, step, sizes)
    add_syncs(launches, places, run.calls)
    described.guards = guards_of(graph, sizes)
    letters, symbols = sizes.letters, sizes.symbols
    described.examples = {letters[name]: symbols[name] for name in letters if name in symbols}
    described.arguments = len(graph.graph_inputs)
    by_call = {at: launch for launch, at in zip(launches, places, strict=True) if at is not None}
    buffers = Buffers(
        code,
        [x.name if isinstance(x, sympy.Symbol) else None for x in graph.graph_inputs.values()],
        symbols,
        letters,
        {
            result.get_name(): sizes.simple(sizes.formula_for_bytes(result))
            for _, result in returned
            if getattr(result.get_device(), "type", None) == "cuda"
        },
        {name: _source_of(name, provenance, graph) for name, _ in run.history.buffers},
        frozenset(x.get_name() for step, x in returned if step.kind == "collective"),
        by_call,
    )
    outside = [x.ops[0] for at, x in by_call.items() if not run.calls[at].is_in_partition]
    # The call of `device_put` has another name in the code.
    outside += (x.ops[0] for x in launches if x.ops == ["device_put"])
    return Described(
        described, buffers, outside, [*map(sizes.bytes_of, graph.graph_inputs.values())]
    )


def _listing(
    graph: Any, dataflow: Sequence[Any], last_ops: Iterable[int], provenance: Provenance
) -> str:
    graphs = list(dict.fromkeys(node.graph for node in dataflow))
    stored = [dataflow[op] for op in last_ops]
    shape_env = graph.sizevars.shape_env
    try:
        return list_lowered(graphs, shape_env, provenance.lowered, stored, dataflow).packed()
    except Exception:  # Only a reproducer needs the listing, and it reports a missing one.
        return ""


def _stored_dtypes(step: ScheduledLaunch) -> set[torch.dtype]:
    """The dtypes that a launch stores, for one that computes none of the graph's ops."""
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


def _returned_buffers(steps: Sequence[ScheduledLaunch]) -> Iterator[tuple[ScheduledLaunch, Any]]:
    for step in steps:
        if step.kind in ("extern", "collective") and step.nodes:
            operation = step.nodes[0].node
            if not operation.get_inputs_that_alias_output() or _returns_new_tensors(operation):
                for result in results(step):
                    if isinstance(result, ir.ExternKernel):
                        yield step, result


def _returns_new_tensors(operation: Any) -> bool:
    schema = getattr(operation.op_overload, "_schema", None)
    return schema is not None and all(value.alias_info is None for value in schema.returns)


def _places(steps: Sequence[ScheduledLaunch], calls: Sequence[Call]) -> Iterator[int | None]:
    """Each launch's position among the code's calls."""
    after = 0
    for step in steps:
        later = range(after, len(calls))
        at = next((i for i in later if _calls(calls[i].callee, step.name)), None)
        after = after if at is None else at + 1
        yield at


def _calls(callee_name: str, step_name: str) -> bool:
    return callee_name.removesuffix(".run") == step_name or f".{step_name}" in callee_name


def _describe_collective(launch: Launch, step: ScheduledLaunch) -> None:
    operation = step.nodes[0].node
    objects = (getattr(x, "value", None) for x in tree_leaves(operation.inputs))
    arguments = [*operation.constant_args, *operation.kwargs.values(), *objects]
    launch.group, launch.reduce_op = group_among(arguments), reduce_op_among(arguments)
    launch.wait = step.wait


def _alive_at_peak(run: Walk, provenance: Provenance, graph: Any) -> list[LiveBuffers]:
    """The buffers that are alive at the peak, grouped by the line that made them."""
    lines: dict[str | None, LiveBuffers] = {}
    for name, size in run.at_peak:
        source = _source_of(name, provenance, graph)
        live = lines.setdefault(source, LiveBuffers([], 0, source))
        live.names.append(name)
        live.bytes += size
    return sorted(lines.values(), key=lambda live: -live.bytes)[:_LINES_AT_PEAK]


def _source_of(name: str, provenance: Provenance, graph: Any) -> str | None:
    """The line that made a buffer, even one that is only allocated, as for a `cat`."""
    buffer = graph.name_to_buffer.get(name)
    operation = buffer.get_defining_op() if buffer else None
    has_name = operation is not None and operation.operation_name
    node = provenance.creator(graph, operation) if has_name else None
    node = node or next(iter(getattr(buffer, "origins", ())), None)
    return source_line(node) if node else None
