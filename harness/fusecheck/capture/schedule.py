"""The launches that the scheduler emits, in order, with the nodes that went into each."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

from torch._inductor import ir
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.scheduler import Scheduler, SchedulerNode
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves

from ..common.patches import Patches
from ..plan.categories import COLLECTIVE_NAME
from ..scheduler.blocks import launch
from ..scheduler.blocks.kernels import FewTokens
from ..scheduler.blocks.node import BlockNode

_CONTROL_FLOW = ("Conditional", "WhileLoop", "InvokeSubgraph", "Switch")
_BOOKKEEPING = (
    *("MultiOutput", "_WaitKernel", "AssertScalar", "DynamicSelectStorageOffset"),
    *("DynamicSliceSize", *_CONTROL_FLOW),
)
_FINAL_REDUCTION = re.compile(r"\bworkspace\w*\[.*?\.view\((.*?)\)\.(sum|amax|amin|prod)\(dim=0")


@dataclass(eq=False)
class ScheduledLaunch:
    kind: str
    name: str
    nodes: list[Any]
    """The scheduler's unfused nodes."""
    graph: Any
    """The GraphLowering that owns them, which may be a subgraph."""
    fused: Any = None
    """The scheduler's node that holds them."""
    args: list[str] = field(default_factory=list)
    finishes: "ScheduledLaunch | None" = None
    """For the sum that ends a mix-order reduction, its kernel."""
    creators: dict[Any, Any] = field(default_factory=dict)
    """For each of `nodes`, the graph's op that made it."""
    partials: list[str] = field(default_factory=list)
    """For a mix-order kernel, the shape of each table of partial results, as Python source."""
    wait: int | None = None
    """For an asynchronous collective, the position of the first launch after its wait."""
    branch: tuple[FewTokens, bool] | None = None
    """If the launch is on one side of a branch: the bound, and whether it is for few tokens."""


class Schedule:
    def __init__(self, patches: Patches) -> None:
        self._steps: list[ScheduledLaunch] | None = None
        self._pending_cpp: list[Any] = []
        self._subgraph_steps: dict[str, list[ScheduledLaunch]] = {}
        self._current: Any = None
        patches.wrap(Scheduler, "enter_context", self._enter)
        patches.wrap(launch, "launch_either", self._either)
        patches.wrap(Scheduler, "codegen_extern_call", self._extern_call)
        patches.wrap(PythonWrapperCodegen, "generate_kernel_call", self._kernel_call)
        patches.wrap(PythonWrapperCodegen, "writeline", self._line)

    @contextmanager
    def recording(self, steps: list[ScheduledLaunch] | None) -> Iterator[None]:
        outer = self._steps, self._pending_cpp, self._subgraph_steps
        self._steps, self._pending_cpp, self._subgraph_steps = steps, [], {}
        try:
            yield
        finally:
            self._steps, self._pending_cpp, self._subgraph_steps = outer
        if steps:
            _assign_nodes(steps)
        for step in steps or ():  # What the graph returns without waiting is in flight to its end.
            if step.wait is None and step.kind == "collective" and "c10d_functional" in step.name:
                step.wait = len(steps or ())

    def _enter(self, stock: Callable[..., None], scheduler: Any, node: Any) -> None:
        stock(scheduler, node)
        self._current = node
        is_loop = any(isinstance(part, SchedulerNode) for part in node.get_nodes())
        if is_loop and _on_cpu(node) and not node.is_template():
            self._pending_cpp.append(node)

    def _either(self, stock: Callable[..., None], node: BlockNode, *args: Any) -> None:
        start = len(self._steps or ())
        stock(node, *args)
        for step in (self._steps or [])[start:]:
            assert node.kernels.only_for
            step.branch = node.kernels.only_for, step.fused is node

    def _extern_call(self, stock: Callable[..., None], scheduler: Any, node: Any) -> None:
        steps, operation = self._steps, node.get_nodes()[0].node
        start = len(steps or ())
        if steps is not None and not _is_bookkeeping(operation):
            name = _call_name(operation)
            kind = "collective" if COLLECTIVE_NAME.search(name) else "extern"
            steps.append(ScheduledLaunch(kind, name, list(node.get_nodes()), V.graph, node))
        if steps and _is_wait(operation):
            _note_wait(operation, steps)
        stock(scheduler, node)
        if steps is not None and isinstance(operation, ir.InvokeSubgraph):
            # A subgraph is generated at its first use only, but launched at each.
            first = self._subgraph_steps.setdefault(operation.subgraph.name, steps[start:])
            steps[start:] = steps[start:] or first

    def _kernel_call(
        self, stock: Callable[..., None], wrapper: Any, name: str, args: Any, **options: Any
    ) -> None:
        stock(wrapper, name, args, **options)
        if self._steps is None:
            return
        if name.startswith("cpp_"):
            # CppScheduling buffers nodes until `flush`, so one call may stand for several nodes.
            done = V.graph.scheduler.completed_operations
            fused = [node for node in self._pending_cpp if node.get_operation_names() <= done]
            self._pending_cpp = [node for node in self._pending_cpp if node not in fused]
            fused = fused or [self._current]
        elif isinstance(self._current, BlockNode):
            self._steps.append(_block_step(self._current, name, self._steps))
            return
        elif self._current.is_extern():  # The user's own Triton kernel.
            self._steps[-1].name = name
            return
        else:
            fused = [self._current]
        nodes = [part for node in fused for part in node.get_nodes()]
        kind = _kind(fused[-1], name)
        self._steps.append(
            ScheduledLaunch(kind, name, nodes, V.graph, fused[-1], [*map(str, args)])
        )

    def _line(self, stock: Callable[..., None], wrapper: Any, line: Any) -> None:
        stock(wrapper, line)
        if self._steps and isinstance(line, str) and (found := _FINAL_REDUCTION.search(line)):
            kernel = next(step for step in reversed(self._steps) if step.kind == "mix_order")
            kernel.partials.append(found[1])
            self._steps.append(ScheduledLaunch("extern", found[2], [], V.graph, finishes=kernel))


def taken(steps: Sequence[ScheduledLaunch], is_few: bool) -> list[ScheduledLaunch]:
    """The launches on one side of the graph's branch, with their waits renumbered."""
    is_taken = [step.branch is None or step.branch[1] == is_few for step in steps]
    return [
        step if step.wait is None else replace(step, wait=sum(is_taken[: step.wait]))
        for step in compress(steps, is_taken)
    ]


def _block_step(node: BlockNode, name: str, earlier: Sequence[ScheduledLaunch]) -> ScheduledLaunch:
    """The fixed scheduler's own kernel, or the second one, which finishes its column sums."""
    if earlier and earlier[-1].fused is node:
        epilogue = [part for part in node.get_nodes() if part not in earlier[-1].nodes]
        return ScheduledLaunch("reduction", name, epilogue, V.graph, node, finishes=earlier[-1])
    nodes = [*dict.fromkeys(x for tiling in node.kernels.launches[0] for x in tiling.program.nodes)]
    step = ScheduledLaunch(node.kernels.kind, name, nodes, V.graph, node)
    if shape := node.workspace_shape:
        step.partials.append(", ".join(map(V.graph.wrapper_code.codegen_python_sizevar, shape)))
    return step


def _is_wait(operation: Any) -> bool:
    return isinstance(operation, ir._WaitKernel) or _call_name(operation).endswith(
        "wait_tensor.default"
    )


def _note_wait(wait: Any, steps: Sequence[ScheduledLaunch]) -> None:
    awaited = {tensor.get_name() for tensor in tree_leaves(wait.inputs)}
    for step in reversed(steps):
        if step.kind == "collective" and step.graph is V.graph:
            outputs = step.nodes[0].get_outputs()
            names = {name for x in outputs for name in (x.get_name(), *x.get_mutations())}
            parts = (getattr(user.node, "node", None) for x in outputs for user in x.users)
            names |= {part.get_name() for part in parts if isinstance(part, ir.MultiOutput)}
            if names & awaited:
                step.wait = step.wait or len(steps)  # A coalesced one ends at its first wait.
                return


def runs_subgraphs(operation: Any) -> bool:
    return any(cls.__name__ in _CONTROL_FLOW for cls in type(operation).__mro__)


def _is_bookkeeping(operation: Any) -> bool:
    return any(cls.__name__ in _BOOKKEEPING for cls in type(operation).__mro__)


def _call_name(operation: Any) -> str:
    name = operation.python_kernel_name or operation.op_overload
    return str(name or type(operation).__name__)


def _on_cpu(node: Any) -> bool:
    return bool(node.get_device().type == "cpu")


def _kind(node: Any, kernel_name: str) -> str:
    if node.is_template():
        return "template"
    if kernel_name.startswith("cpp_") or _on_cpu(node):
        return "cpp"
    if node.is_foreach():
        return "combo"
    if type(node).__name__ == "FusedMixOrderReductions":  # The class does not exist before 2.10.
        return "pointwise" if kernel_name.startswith("triton_poi") else "mix_order"
    return "reduction" if node.is_reduction() else "pointwise"


def _assign_nodes(steps: Sequence[ScheduledLaunch]) -> None:
    """Where one fused node became several kernels, give each only the nodes that it writes."""
    by_node: dict[int, list[ScheduledLaunch]] = {}
    for step in dict.fromkeys(steps):
        if step.args:
            by_node.setdefault(id(step.fused), []).append(step)
    for kernels in by_node.values():
        if len(kernels) < 2:
            continue
        homes: dict[Any, ScheduledLaunch] = {}
        for node in reversed(kernels[0].nodes):
            real_name = node.scheduler.mutation_real_name
            written = {real_name.get(name, name) for name in node.get_buffer_names()}
            users = (user.node for output in node.get_outputs() for user in output.users)
            writers = (kernel for kernel in kernels if written.intersection(kernel.args))
            readers = (homes[user] for user in users if user in homes)
            first = kernels[0] if node.is_reduction() and kernels[0].kind == "mix_order" else None
            homes[node] = first or next(writers, None) or next(readers, kernels[0])
        nodes = kernels[0].nodes
        for kernel in kernels:
            kernel.nodes = [node for node in nodes if homes[node] is kernel]
