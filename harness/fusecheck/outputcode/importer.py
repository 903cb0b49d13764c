"""A Plan from output code alone, for when the program itself is not at hand."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from ..plan import Graph, Launch, Op, Plan, RankPlan
from ..plan.categories import COLLECTIVE_NAME
from .logs import modules_in
from .module import OutputModule
from .walk import Call, item_size, walk

LIMITS = (
    "read from output code, which cannot tell why a fusion was missed, nor the torch release, "
    "the scheduler or graph breaks; ops are Inductor's labels, bytes are estimates, and "
    "the peak leaves out what calls return"
)
_PHASE = re.compile(r"# AOT ID: \['\d+_(inference|forward|backward)")
_ORIGINS = re.compile(r"Original ATen: \[(.*?)\]")
_ELEMENTS_OF_A_PROGRAM = re.compile(r"'fusecheck_elements': (\d+)")
_POINTERS = re.compile(r"'(\w+)': '\*(\w+)'")
_FINAL_REDUCTION = re.compile(r"workspace\w*\.view\.(sum|amax|amin|prod)\b")
_LIBRARY_CALL = re.compile(r"(?:extern_kernels|aten|torch\.ops\.\w+|inductor_ops)\.(\w+)")
_REDUCES = re.compile(r"^(mean|sum|var|amax|amin|max$|min$|argm|prod|any|all$)|softmax|_norm")
_VIEWS = {
    *("view", "_unsafe_view", "reshape", "slice", "select", "permute", "t", "transpose", "expand"),
    *("squeeze", "unsqueeze", "split", "split_with_sizes", "alias", "detach", "unbind"),
    *("as_strided", "wait_tensor"),
}
_CALLS = re.compile(r"^(addmm|b?mm|_scaled_mm|convolution)|attention")


def import_plan(path: Path) -> Plan:
    streams: dict[tuple[str, int], list[Graph]] = {}
    parsed: dict[str, tuple[Graph, bool]] = {}
    for module in modules_in(path):
        if module.code not in parsed:
            parsed[module.code] = read_graph(module.code)
        streams.setdefault(module.stream, []).append(parsed[module.code][0])
    notes = [LIMITS]
    labelled = all(kind == "rank" for kind, _ in streams)
    if not labelled and len(streams) > 1:
        notes.append("the text names no ranks, so processes are numbered in the order of their ids")
    if any(is_cut for _, is_cut in parsed.values()):
        notes.append("parts of the code were cut out, so launches may be missing")
    ranks = [
        RankPlan(number if labelled else at, graphs)
        for at, ((_, number), graphs) in enumerate(sorted(streams.items()))
    ]
    world_size = ranks[-1].rank + 1
    return Plan(
        path.name, "unknown", "imported", "unknown", "unknown", world_size, ranks, notes=notes
    )


def read_graph(code: str) -> tuple[Graph, bool]:
    """The graph, and whether its code has gaps."""
    module = OutputModule(code)
    run = walk(module)
    calls = run.calls
    if module.is_cut and not any(
        call.callee.removesuffix(".run") in module.kernels for call in calls
    ):
        defined = (Call(f"{name}.run", "", (), ()) for name in module.kernels if name)
        calls = calls if any(call.callee.endswith(".run") for call in calls) else [*defined, *calls]
    launches = [launch for call in calls for launch in _launch(call, module)]
    dataflow: list[Op] = []
    for launch in launches:
        launch.computes = list(range(len(dataflow), len(dataflow) + len(launch.ops)))
        dataflow += [Op([name], []) for name in launch.ops]
    phase = found[1] if (found := _PHASE.search(code, 0, 200)) else "inference"
    graph = Graph(phase, launches, run.allocations, run.peak_bytes, code=code, dataflow=dataflow)
    return graph, module.is_cut


def _labels(name: str, module: OutputModule) -> list[str]:
    if listed := _ORIGINS.search(module.labels.get(name, "")):
        return [op.rpartition(".")[2] for op in listed[1].split(", ")]
    return [word for word in name.partition("_fused_")[2].split("_") if word.isalpha()]


def _launch(call: Call, module: OutputModule) -> Iterator[Launch]:
    name = call.callee.removesuffix(".run")
    source = module.kernels.get(name, "")
    if kind := kernel_kind(name, source):
        size, moved = _size_and_bytes(call, source, kind)
        yield Launch(kind, _computed(_labels(name, module), kind), moved, size, name, source)
    elif source or call.callee.endswith(".run"):  # The user's own Triton kernel.
        yield Launch("extern", [re.sub(r"_\d+$", "", name)], 0, "?", name, source)
    elif found := _FINAL_REDUCTION.match(name) or _LIBRARY_CALL.match(name):
        if found[1] != "wait_tensor":
            kind = "collective" if COLLECTIVE_NAME.search(name) else "extern"
            yield Launch(kind, [found[1].removesuffix("_out")], 0, "?", name, call.text)
    elif re.fullmatch(r"\w*(buf|arg|primals_)[\d_]+\.(copy_|item|set_)", name):
        yield Launch("extern", [name.rpartition(".")[2]], 0, "?", name, call.text)


def kernel_kind(name: str, source: str) -> str | None:
    if name.startswith("cpp_"):
        return "cpp"
    if name.startswith(("triton_tem_", "cutlass_", "cutedsl_")):
        return "template"
    if not name.startswith(("triton_", "multi_kernel")):
        return None
    if name.startswith("triton_for_") or "ComboKernelGrid" in source:
        return "combo"
    if "MixOrderReductionGrid" in source or "'fusecheck_kind': 'mix_order'" in source:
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
    if kind == "reduction" and (each := _ELEMENTS_OF_A_PROGRAM.search(source)):
        loops = (*loops, int(each[1]))
    most = math.prod(loops) if loops and kind in ("pointwise", "reduction") else None
    moved = 0
    for (pointer, dtype), elements in zip(
        _POINTERS.findall(signature), call.arguments, strict=False
    ):
        touched = min(elements or most or 0, most or elements or 0)
        moved += touched * item_size(dtype) * (2 if pointer.startswith("in_out") else 1)
    return " x ".join(map(str, loops)) or "?", moved
