"""Launching a block kernel for few tokens, and stock's kernels for more, from one graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import sympy
from torch._inductor.codegen.wrapper import EnterSubgraphLine, ExitSubgraphLine, FreeIfNotReusedLine
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from ..compat.protocols import Snode
from .kernels import stored_by
from .node import BlockNode


def position_of(graph: GraphLowering, size: sympy.Expr) -> int | None:
    """The position of the graph input that equals `size`, under whichever symbol."""
    sizes = (
        isinstance(x, sympy.Symbol) and graph.sizevars.simplify(x)
        for x in graph.graph_inputs.values()
    )
    return next((at for at, x in enumerate(sizes) if size.is_Symbol and x == size), None)


def launch_either(node: BlockNode, launch: Callable[[], None]) -> None:
    """Emit a branch that launches the block kernel for few tokens, and stock's kernels for more.

    Each side allocates the node's results, and frees the inputs that die with it.
    """
    wrapper, scheduler, few = V.graph.wrapper_code, V.graph.scheduler, node.kernels.only_for
    assert few
    dying = OrderedSet(node.last_usage)
    scheduler.buffer_names_to_free -= dying
    scheduler.free_buffers()
    before = {name: getattr(wrapper, name).copy() for name in ("allocated", "freed", "reuses")}
    internal = OrderedSet(node.get_buffer_names()) - stored_by(node.get_nodes())
    with _branch(f"if {few.size} <= {few.most}:"):
        scheduler.buffer_names_to_free |= dying - internal
        launch()
    vars(wrapper).update(before)
    with _branch("else:"):
        # In older releases, a later write can keep a buffer alive that only this branch has.
        _generate_as_stock(node.replaced, dying | internal)
    scheduler.name_to_fused_node.update({x.get_name(): node for x in node.get_nodes()})


@contextmanager
def _branch(header: str) -> Iterator[None]:
    """Emit one side of a branch as a subgraph, so that Inductor reuses no buffer across it."""
    wrapper = V.graph.wrapper_code
    wrapper.writeline(header)
    wrapper.writeline(EnterSubgraphLine(wrapper, V.graph))
    start = len(wrapper.lines)
    yield
    # Inductor's planner assumes that the node that frees a buffer precedes the one that reuses it.
    for line in wrapper.lines[start:]:
        if isinstance(line, FreeIfNotReusedLine) and hasattr(line, "scheduler_node_index"):
            line.scheduler_node_index -= 1
    wrapper.writeline(ExitSubgraphLine(wrapper))


def _generate_as_stock(parts: Sequence[Snode], dying: OrderedSet[str]) -> None:
    scheduler = V.graph.scheduler
    real = scheduler.mutation_real_name
    last_users = {
        real.get(name, name): x for x in parts for name in x.used_or_aliased_buffer_names()
    }
    scheduler.name_to_fused_node.update(
        {x.get_name(): part for part in parts for x in part.get_nodes()}
    )
    for part in parts:
        scheduler.enter_context(part)
        scheduler.buffer_names_to_free.update(
            x for x in dying if last_users.get(x, parts[-1]) is part
        )
        if part.is_extern():
            scheduler.codegen_extern_call(part)
        else:
            scheduler.get_backend(part.get_device()).codegen_node(part)
        scheduler.available_buffer_names.update(part.get_buffer_names())
        scheduler.completed_operations.update(part.get_operation_names())
