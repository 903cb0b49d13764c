"""Which of the graph's ops each of Inductor's operations really computes.

Inductor's own `origins` hold every op that was nearby while lowering. Instead, each loop is tagged
with the op that created it, and evaluating a kernel's body shows which loops it has inlined.
"""

import operator
import re
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx import Node

from ..common.patches import Patches
from ..common.schemas import mutated_arguments
from ..plan import Op
from .dtypes import dtype_names

_TAG = "_fusecheck_op"
_USUAL_NAMES = {
    "convert_element_type": "_to_copy",
    "clamp_min": "clamp",
    "clamp_max": "clamp",
    "prepare_softmax_online": "softmax",
}
# Ops that hold a reduction or a call, even where a pass has replaced it or it ran in the forward.
_COMPOSITE = re.compile(r"softmax|_norm|_loss|logsumexp|attention|mm$|^(mean|var|std|sum)")
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n(?! *File ")(.*)')
_NOT_THE_USERS = (
    str(Path(torch.__file__).parent) + "/",
    sysconfig.get_path("stdlib") + "/functools",
)


class Provenance:
    def __init__(self, patches: Patches) -> None:
        self._inlined: set[Node] | None = None
        self._creators: dict[tuple[int, str], Node] = {}
        self._unfusible_ops: set[Node] = set()
        self._graphs: list[Any] = []  # Keeps the ids in `_creators` from being reused.
        self.lowered: dict[Node, Any] = {}
        """Inductor's value for each op."""
        patches.wrap(GraphLowering, "run_node", self._lower)
        patches.wrap(ir.Loops, "__post_init__", self._tag)
        patches.wrap(ir.Pointwise, "make_loader", self._traceable_loader)
        patches.wrap(GraphLowering, "register_operation", self._register)

    def clear(self) -> None:
        for notes in (self._creators, self._unfusible_ops, self._graphs, self.lowered):
            notes.clear()

    def creator(self, graph: Any, operation: Any) -> Node | None:
        return self._creators.get((id(graph), operation.get_operation_name()))

    def computed_by(self, graph: Any, operation: Any) -> set[Node]:
        creator = self.creator(graph, operation)
        if not isinstance(operation, ir.ComputedBuffer):
            return {creator} if creator else set()
        loops = operation.data
        found: set[Node] = set()
        self._inlined = found
        try:
            with V.set_graph_handler(graph):
                V.KernelFormatterHandler.ir_to_string(loops.inner_fn, *loops.inner_fn_args())
        finally:
            self._inlined = None
        # A mean's division may be inlined into a consumer, which still does not compute the mean.
        found -= self._unfusible_ops
        if creator and (creator not in self._unfusible_ops or not isinstance(loops, ir.Pointwise)):
            found.add(creator)
        return found

    def describe(
        self, launches: Sequence[set[Node]]
    ) -> tuple[list[Op], dict[Node, int], list[str]]:
        """The dataflow among the ops of `launches`, their positions in it, and their callers."""
        computed = set().union(*launches)
        graphs = list(dict.fromkeys(node.graph for nodes in launches for node in nodes))
        composites = {_original_name(node) for node in computed & self._unfusible_ops}
        ops: list[Op] = []
        positions: dict[Node, int] = {}
        carried: dict[Node, set[int]] = {}
        callers: dict[str, int] = {}
        for node in (node for graph in graphs for node in graph.nodes):
            inputs = set().union(*(carried.get(arg, ()) for arg in node.all_input_nodes))
            if node in computed:
                source, *outer = _lines_of(node) or [""]
                places = [callers.setdefault(line, len(callers)) for line in outer]
                ops.append(
                    Op(self._names(node, composites), sorted(inputs), source or None, places)
                )
                ops[-1].dtype = _dtype_of(node)
                positions[node] = len(ops) - 1
                inputs = {len(ops) - 1}
            elif isinstance(node.meta.get("val"), torch.SymInt):
                continue  # Reading a tensor's size is no data dependency.
            carried[node] = inputs
            written = mutated_arguments(node.target, node.args, node.kwargs)
            carried.update({x: inputs for x in written if isinstance(x, Node)})
        return ops, positions, [*callers]

    def _names(self, node: Node, composites: set[str | None]) -> list[str]:
        own, original = _name(node.target), _original_name(node)
        usual = op_name(node)
        composite = original is None or original in composites or _COMPOSITE.search(original)
        if original is None or (composite and node not in self._unfusible_ops):
            names = [usual, own]  # The `exp` of a softmax must not pass for the softmax.
        elif node in self._unfusible_ops:
            names = [usual, original]
        else:
            names = [original, own]
        return list(dict.fromkeys(names))

    def _lower(self, stock: Callable[..., Any], graph: Any, node: Node) -> Any:
        value = self.lowered[node] = stock(graph, node)
        return value

    def _tag(self, stock: Callable[..., None], loops: Any, *args: Any) -> None:
        stock(loops, *args)
        if (
            isinstance(node := getattr(V.graph, "current_node", None), Node)
            and node.op == "call_function"
        ):
            object.__setattr__(loops, _TAG, node)

    def _traceable_loader(self, stock: Callable[..., Any], loops: Any) -> Any:
        load, node = stock(loops), getattr(loops, _TAG, None)

        def traceable(*args: Any, **kwargs: Any) -> Any:
            if self._inlined is not None and node is not None:
                self._inlined.add(node)
            return load(*args, **kwargs)

        return traceable

    def _register(
        self, stock: Callable[..., str], graph: Any, operation: Any, *args: Any, **kwargs: Any
    ) -> str:
        name = stock(graph, operation, *args, **kwargs)
        loops = operation.data if isinstance(operation, ir.ComputedBuffer) else None
        creator = graph.current_node if loops is None else getattr(loops, _TAG, None)
        if isinstance(creator, Node) and creator.op == "call_function":
            if graph not in self._graphs:
                self._graphs.append(graph)
            self._creators[id(graph), name] = creator
            if not isinstance(loops, ir.Pointwise) and not operation.is_no_op():
                self._unfusible_ops.add(creator)
        return name


def source_line(node: Node) -> str | None:
    """The innermost line outside torch that led to `node`."""
    return next(iter(_lines_of(node)), None)


def _lines_of(node: Node) -> list[str]:
    return users_lines(node.meta.get("stack_trace") or "")


def users_lines(trace: str) -> list[str]:
    """The lines of a printed stack that are outside torch. The innermost is first."""
    frames = _FRAME.findall(trace)
    frames = [frame for frame in frames if not frame[0].startswith(_NOT_THE_USERS)] or frames[-1:]
    return [f"{file}:{line}: {text.strip()}" for file, line, text in reversed(frames)]


def _dtype_of(node: Node) -> str:
    value = node.meta.get("val")
    return "".join(dtype_names({value.dtype}, False)) if isinstance(value, torch.Tensor) else ""


def op_name(node: Node) -> str:
    return _USUAL_NAMES.get(_name(node.target), _name(node.target))


def _name(target: Any) -> str:
    if isinstance(target, str):
        return re.sub(r"^aten\.(\w+).*", r"\1", target)
    target = getattr(target, "overloadpacket", target)
    return str(getattr(target, "__name__", type(target).__name__))


def _original_name(node: Node) -> str | None:
    original = node.meta.get("original_aten")
    return None if original is None or original is operator.getitem else _name(original)
