"""Small kernels that do not depend on each other are launched one by one.

Defect: in a decode step the rotations of q and k, the cache writes and the mask each take a launch
of their own, which costs more than their work. So does each BatchNorm's counter.

Cause: Inductor fuses independent nodes only if they have the same loops and read the same data. Its
combo kernels are off by default, and choose by timing or not at all.

Fix: give each kernel a range of one launch's programs.

Safe because: each program runs one kernel's code, and no kernel of a launch depends on another.
Nothing is moved across a collective or a custom op, and large kernels keep their order.

Limit: if `combo_kernels` is on, it takes only block kernels, which Inductor cannot combine.

Upstream: vllm#43355.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch._inductor import config, ir
from torch._inductor.scheduler import NopKernelSchedulerNode
from torch._inductor.virtualized import V

from ..blocks.dims import Role
from ..blocks.dtypes import Unsupported
from ..blocks.ir import is_expensive
from ..blocks.kernels import Kernels, in_one_launch, plan
from ..blocks.node import BlockNode
from ..blocks.program import estimate
from ..blocks.tiling import Tiling
from ..compat.nodes import unfused
from ..compat.protocols import Snode
from ..cost.merges import gain
from ..cost.stock import SHORT_ROW
from .draft import Draft, applied, is_candidate, late_rule

_FARTHEST, _MOST_PARTS = 16, 16
_MOST_ELEMENTS = 2**24
"""Beside a larger kernel, the launch that is saved is less than the cost model's error."""
_FEW_ELEMENTS = 2**20
"""A kernel up to this size holds so little memory that it may be moved."""
_DOUBT_OF_COPIES = 0.25


def share_in_final_order(
    stock: Callable[..., list[Snode]], nodes: list[Snode], *tables: Any
) -> list[Snode]:
    """Share launches once Inductor has put the kernels in its best order for memory."""
    nodes = stock(nodes, *tables)
    merged = applied(_share_launches, V.graph.scheduler, nodes)
    # With no method to try, stock only notes again which kernels use each buffer.
    return nodes if merged == nodes else stock(merged, *tables, methods=[])


@late_rule
def share_if_never_reordered(graph: Draft) -> None:
    if not config.reorder_for_peak_memory:
        _share_launches(graph)


def _share_launches(graph: Draft) -> None:
    planned: dict[Snode, Kernels | None] = {}
    most_parts = min(_MOST_PARTS, config.max_fusion_size)

    def alone(node: Snode) -> Kernels | None:
        if node not in planned:
            planned[node] = None if graph.ends_stocks_sum([node]) else _planned(node)
        return planned[node]

    for first in graph.candidates():
        if not _may_share(first):
            continue
        parts, best, most = [first], None, 0.0
        for node in _neighbours(graph, first):
            if len(parts) >= most_parts or not _can_join(graph, parts, node):
                continue
            forms = [alone(part) for part in (*parts, node)]
            if all(forms):
                kernels = in_one_launch([*filter(None, forms)])
                doubt = _DOUBT_OF_COPIES if all(map(_is_like_a_copy, kernels.launches[0])) else 1
                if (saved := gain(kernels, [[*parts, node]], doubt)) > most:
                    parts, best, most = [*parts, node], kernels, saved
        if best:
            graph.merge(parts, best)


def _may_share(node: Snode) -> bool:
    is_left_to_combos = config.combo_kernels and not isinstance(node, BlockNode)
    return not is_left_to_combos and _elements(node) <= _MOST_ELEMENTS


def _planned(node: Snode) -> Kernels | None:
    try:
        kernels = node.kernels if isinstance(node, BlockNode) else plan(unfused([node]), False)
    except Unsupported:
        return None
    if kernels.finish or kernels.main.loop:
        return None
    program = kernels.main.program
    loaded = sum(program.elements(load.axes) for load in program.loads)
    if max(loaded, _elements(node)) <= _FEW_ELEMENTS or isinstance(node, BlockNode):
        return kernels
    # Unless a large kernel is much like a copy, stock's autotuning is worth more than a launch.
    return kernels if _is_like_a_copy(kernels.main) else None


def _is_like_a_copy(tiling: Tiling) -> bool:
    values, row = tiling.program.values, tiling.dims[-1]
    reduces_long_rows = row.role is Role.PERSISTENT and row.block > SHORT_ROW
    is_light = not any(map(is_expensive, values))
    return (
        tiling.has_vectors and is_light and (reduces_long_rows or not tiling.program.reduces_rows)
    )


def _neighbours(graph: Draft, first: Snode) -> list[Snode]:
    """The nodes that follow, up to one whose place in the order may matter."""
    found = []
    for node in graph.after(first, _FARTHEST):
        if is_candidate(node):
            found.append(node)
        elif not isinstance(node, NopKernelSchedulerNode) and not _is_library_call(node):
            break
    return found


def _is_library_call(node: Snode) -> bool:
    operation = getattr(node, "node", None)
    op = getattr(operation, "op_overload", None)
    is_aten = getattr(op, "namespace", None) == "aten"
    return isinstance(operation, ir.ExternKernelOut | ir.MultiOutput) or is_aten


def _can_join(graph: Draft, parts: Sequence[Snode], node: Snode) -> bool:
    if node.get_device() != parts[0].get_device() or not _may_share(node):
        return False
    if any(not node.ancestors.isdisjoint(part.get_operation_names()) for part in parts):
        return False
    if (between := graph.between([*parts, node])) is None:
        return False
    earlier, later = between
    if earlier and not all(is_candidate(x) and _elements(x) <= _FEW_ELEMENTS for x in later):
        return False
    moved = parts if earlier else [node] if later else []
    return all(_elements(part) <= _FEW_ELEMENTS for part in moved)


def _elements(node: Snode) -> int:
    outer, inner = node.group[1][:2]
    return estimate(outer * inner)
