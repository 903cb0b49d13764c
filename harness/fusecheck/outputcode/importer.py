"""A Plan from output code alone, for when the program itself is not at hand."""

import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..common.errors import FusecheckError
from ..plan import Graph, Launch, Op, Plan, RankPlan
from ..plan.categories import COLLECTIVE_NAME
from ..plan.plan import EXCERPT
from .logs import read_log
from .module import OutputModule
from .op_names import ops_in
from .walk import Call, item_size, walk
from .writers import ranks_of

LIMITS = (
    "read from output code, which cannot tell why a fusion was missed, "
    "nor the scheduler or graph breaks; ops are Inductor's labels, bytes are estimates, and "
    "the peak leaves out what calls return"
)
_PHASE = re.compile(r"# AOT ID: \['\d+_(inference|forward|backward)")
_ORIGINS = re.compile(r"Original ATen: \[(.*?)\]")
_ELEMENTS_OF_A_PROGRAM = re.compile(r"'fusecheck_elements': (\d+)")
_OUR_KIND = re.compile(r"'fusecheck_kind': '(pointwise|reduction|mix_order|combo|template)'")
_POINTERS = re.compile(r"'(\w+)': '\*(\w+)'")
_FINAL_REDUCTION = re.compile(r"workspace\w*\.view\.(sum|amax|amin|prod)\b")
_LIBRARY_CALL = re.compile(
    r"(?:extern_kernels|aten|torch\.ops\.\w+|inductor_ops|_?c10d_functional)\.(\w+)"
)
_OLD_COLLECTIVE = re.compile(r"(?:dist|fun_col_impl|fun_col)\._?((?:all_|reduce_sc|broadcast)\w*)")
_IDLE = re.compile(
    r"^$|^(torch\.(cuda|_C|accelerator|Size)|math|c10d|print|len|int|float|min|max|list|tuple)\b"
    r"|wait|stream|event|register|debug|as_strided|\.(size|stride|numel|view|storage_offset|zero_)$",
    re.IGNORECASE,
)
"""Calls that are known to launch nothing of their own."""
_CPP_TYPES = {"double": 8, "float": 4, "long": 8, "half": 2, "at::Half": 2, "bool": 1}
_REDUCES = re.compile(r"^(mean|sum|var|amax|amin|max$|min$|argm|prod|any|all$)|softmax|_norm")
_VIEWS = {
    *("view", "_unsafe_view", "reshape", "slice", "select", "permute", "t", "transpose", "expand"),
    *("squeeze", "unsqueeze", "split", "split_with_sizes", "alias", "detach", "unbind"),
    *("as_strided", "wait_tensor"),
}
_CALLS = re.compile(r"^(addmm|b?mm|_scaled_mm|convolution)|attention")


def import_plan(path: Path, lines: Iterable[str] | None = None) -> Plan:
    """`lines` are those of `path`, if the caller has opened it."""
    log = read_log(path, lines)
    ranks, are_told = ranks_of({module.writer for module in log.modules})
    plans = {rank: RankPlan(rank, []) for rank in sorted(ranks.values())}
    parsed: dict[str, _Parsed] = {}
    is_excerpt = False
    for module in log.modules:
        found = parsed[module.code] = parsed.get(module.code) or _parse(module.code)
        plan = plans[ranks[module.writer]]
        if module.has_start and not found.has_ellipsis and (module.is_open or not found.returns):
            where = f"graph {len(plan.graphs) + 1}" + f" of rank {plan.rank}" * (len(plans) > 1)
            raise FusecheckError(f"{path} is cut short: the output code of {where} has no end")
        is_excerpt |= found.has_gaps or not found.returns
        plan.graphs.append(found.graph)
    notes = [LIMITS, *(f"skipped {what}" for what in log.skipped)]
    if unknown := sorted({name for found in parsed.values() for name in found.unknown_calls}):
        notes.append(f"skipped calls that were not understood: {', '.join(unknown[:10])}")
    if not are_told:
        notes.append("the text does not number its ranks, so processes are numbered in order")
    notes += [EXCERPT] * is_excerpt
    for writer, reasons in log.recompiles.items():
        for rank in (ranks[x] for x in ranks if x[1:] == writer[1:]):
            plans[rank].recompiles = [*dict.fromkeys(reasons)]
    run = path.name, log.torch or "unknown", "imported", "unknown", "unknown", max(plans) + 1
    return Plan(*run, list(plans.values()), notes=notes)


class _Parsed(NamedTuple):
    graph: Graph
    returns: bool
    has_ellipsis: bool
    has_gaps: bool
    unknown_calls: set[str]


def _parse(code: str) -> _Parsed:
    module = OutputModule(code)
    run = walk(module)
    calls = run.calls
    launched = {call.callee.removesuffix(".run") for call in calls}
    if module.is_cut and not any(kernel_kind(name, "") for name in launched):
        calls = [*(Call(f"{name}.run", "", (), ()) for name in module.kernels if name), *calls]
    launches = [launch for call in calls for launch in _launch(call, module)]
    dataflow: list[Op] = []
    for launch in launches:
        launch.computes = list(range(len(dataflow), len(dataflow) + len(launch.ops)))
        dataflow += [Op([name], []) for name in launch.ops]
    phase = found[1] if (found := _PHASE.search(code, 0, 200)) else "inference"
    graph = Graph(phase, launches, run.allocations, run.peak_bytes, code=code, dataflow=dataflow)
    unknown = {
        x.callee for x in calls if not any(_launch(x, module)) and not _IDLE.search(x.callee)
    }
    lacks_kernels = any(x.is_kernel and not x.code and "multi" not in x.name for x in launches)
    has_gaps = module.is_cut or lacks_kernels or module.functions["call"].has_gaps
    return _Parsed(graph, module.functions["call"].returns, module.has_ellipsis, has_gaps, unknown)


def _labels(name: str, module: OutputModule) -> list[str]:
    if listed := _ORIGINS.search(module.labels.get(name, "")):
        return [op.rpartition(".")[2] for op in listed[1].split(", ")]
    return ops_in(name)


def _launch(call: Call, module: OutputModule) -> Iterator[Launch]:
    name = call.callee.removesuffix(".run")
    source = module.kernels.get(name, "")
    if kind := kernel_kind(name, source):
        size, moved = _size_and_bytes(call, source, kind)
        if kind == "cpp":
            pairs = zip(module.cpp_pointers.get(name, ()), call.arguments, strict=False)
            moved = sum((count or 0) * (_CPP_TYPES.get(x) or item_size(x)) for x, count in pairs)
        yield Launch(kind, _computed(_labels(name, module), kind), moved, size, name, source)
    elif source or call.callee.endswith(".run"):  # The user's own Triton kernel.
        yield Launch("extern", [re.sub(r"_\d+$", "", name)], 0, "?", name, source)
    elif found := _OLD_COLLECTIVE.match(name):
        yield Launch("collective", [found[1]], 0, "?", name, call.text)
    elif found := _FINAL_REDUCTION.match(name) or _LIBRARY_CALL.match(name):
        if found[1] != "wait_tensor":
            kind = "collective" if COLLECTIVE_NAME.search(name) else "extern"
            yield Launch(kind, [found[1].removesuffix("_out")], 0, "?", name, call.text)
    elif re.fullmatch(r"\w*(buf|arg|primals_)[\d_]+\.(copy_|item|set_)", name):
        yield Launch("extern", [name.rpartition(".")[2]], 0, "?", name, call.text)


def kernel_kind(name: str, source: str) -> str | None:
    if name.startswith(("cpp_", "kernel_cpp_")):
        return "cpp"
    if name.startswith(("triton_tem_", "cutlass_", "cutedsl_")):
        return "template"
    if not name.startswith(("triton_", "multi_kernel")):
        return None
    if name.startswith("triton_for_") or "ComboKernelGrid" in source:
        return "combo"
    if ours := _OUR_KIND.search(source):
        return ours[1]
    if "MixOrderReductionGrid" in source:
        return "mix_order"
    is_pointwise = name.startswith("triton_poi_") or "@triton_heuristics.pointwise" in source
    return "pointwise" if is_pointwise else "reduction"


def _computed(ops: list[str], kind: str) -> list[str]:
    """Inductor labels a kernel with ops that are merely nearby. Drop those it cannot compute."""

    def is_possible(op: str) -> bool:
        if op in _VIEWS or COLLECTIVE_NAME.search(op) or (kind != "template" and _CALLS.search(op)):
            return False
        return kind != "pointwise" or not _REDUCES.search(op)

    return sorted(filter(is_possible, set(ops) - {""})) or ["copy"]


def _size_and_bytes(call: Call, source: str, kind: str) -> tuple[str, int]:
    start = source.find("'signature': {")
    signature = source[start : source.find("}", start)] if start >= 0 else ""
    loops = call.numbers[len(call.numbers) - signature.count("numel'") :] if signature else ()
    if kind == "pointwise" and loops:
        loops = (math.prod(loops),)
    if kind != "mix_order" and (each := _ELEMENTS_OF_A_PROGRAM.search(source)):
        loops = (*loops, int(each[1]))
    most = math.prod(loops) if loops and kind in ("pointwise", "reduction") else None
    moved = 0
    for (pointer, dtype), elements in zip(
        _POINTERS.findall(signature), call.arguments, strict=False
    ):
        touched = min(elements or most or 0, most or elements or 0)
        moved += touched * item_size(dtype) * (2 if pointer.startswith("in_out") else 1)
    return " x ".join(map(str, loops)) or "?", moved
