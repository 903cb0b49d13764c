"""Why async tensor parallelism has left an all-gather or a reduce-scatter and its matmul apart."""

import functools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._inductor import config
from torch.distributed import _symmetric_memory

from ..provenance import op_name

aten = torch.ops.aten
_MATMULS = aten.mm.default, aten._scaled_mm.default
_NO_GROUP = "async TP skips a group for which enable_symm_mem_for_group was not called"
_REARRANGING = "split", "getitem", "cat", "reshape", "view", "_unsafe_view", "alias"
_NODES_SEARCHED = 64


def obstacle(first: Any, second: Any) -> str | None:
    """Why async TP left an all-gather apart, given the FX nodes of a producer and its consumer."""
    if not config._micro_pipeline_tp or first is None:
        return None
    # Importing here spares other runs the import of the pass.
    from ...scheduler.repairs.ordering import gathers

    gathered = next(filter(gathers.is_gathered, (first, *first.users)), None)
    if gathered is None:
        return None
    gather = gathered.args[0]
    is_hidden = second in gathers.hidden_matmuls(gathered)
    if not _symmetric_memory.is_symm_mem_enabled_for_group(gather.args[2]):
        if is_hidden or gather in _fusible_gathers(gather.graph):
            return _NO_GROUP
    elif is_hidden:
        return (
            "async TP does not see the matmul behind a view of the all-gather's result, "
            "such as the one that gathers a batch of 1"
        )
    elif path := _path_to_matmul(gathered, lambda node: node.users):
        # A weight that FSDP has gathered is the right operand, which async TP never takes.
        is_activation = path[-1].args[0] is path[-2]
        return _in_the_way(path, "all-gather") if is_activation else None
    return None


def before_scatter(scatter: Any) -> str | None:
    """Why async TP left a reduce-scatter apart from its matmul, given the collective's FX node."""
    wanted = torch.ops._c10d_functional.reduce_scatter_tensor.default
    if not config._micro_pipeline_tp or scatter is None or scatter.target is not wanted:
        return None
    if not _symmetric_memory.is_symm_mem_enabled_for_group(scatter.args[3]):
        return None
    path = _path_to_matmul(scatter, lambda node: node.all_input_nodes)
    # A weight's gradient, which FSDP scatters, has a transposed left operand.
    if not path or getattr(path[-1].args[0], "target", None) is aten.permute.default:
        return None
    return _in_the_way(path[::-1], "reduce-scatter")


def _path_to_matmul(start: Any, neighbours: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """The shortest path from `start` to a matmul through pointwise ops and views, ends included."""
    paths, seen = deque([[start]]), {start}
    while paths and len(seen) < _NODES_SEARCHED:
        path = paths.popleft()
        for node in (x for x in neighbours(path[-1]) if x not in seen):
            if node.target in _MATMULS:
                return [*path, node]
            seen.add(node)
            name = op_name(node)
            is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
            if is_pointwise or name in (*_REARRANGING, "_to_copy", "permute", "clone"):
                paths.append([*path, node])
    return []


def _in_the_way(path: list[Any], collective: str) -> str:
    names = dict.fromkeys(op_name(node) for node in path[1:-1])
    if ops := [name for name in names if name not in _REARRANGING]:
        return (
            f"async TP fuses a matmul only with the {collective} right beside it, and between "
            f"these two run {', '.join(x.replace('_to_copy', 'a cast') for x in ops)}"
        )
    return f"async TP's pass has passed over this {collective} and its matmul"


@functools.lru_cache(maxsize=1)
def _fusible_gathers(graph: Any) -> set[Any]:
    from torch._inductor.fx_passes import micro_pipeline_tp

    found = micro_pipeline_tp.find_all_gather_patterns(graph)
    return {x.ag_node for x in found if micro_pipeline_tp._find_consumer_matmuls(x.res_node)}
