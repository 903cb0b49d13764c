"""A scatter into an expanded tensor writes to all its copies at once.

Defect: `row.expand(n, -1).index_add(0, owner, x)` silently adds every term to every row. The
gradient of `x.slice_scatter(...).sum()` silently comes out as one constant.

Cause: an expanded tensor has one element in memory for many places. Inductor makes the scatter in
place on it, or gives the result the same strides of 0, and then computes only one of its elements.

Fix: give the target of a scatter an element of its own for each place.

Safe because: eager makes the same copy. It is added only where elements are known to share memory.

Upstream: pytorch#183986, pytorch#180771.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.fx_passes import reinplace
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...failures import fired

aten = torch.ops.aten
_SCATTERS = (
    *(aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter, aten.copy),
    *(aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.masked_scatter),
    *(aten.index_add, aten.index_copy, aten.index_fill, aten.index_reduce, aten.put),
)


def give_targets_memory(
    stock: Callable[..., Any], module: GraphModule, *args: Any, **kwargs: Any
) -> Any:
    """Copy expanded targets. `stock` computes the fake values, so it runs again after a change."""
    mode = stock(module, *args, **kwargs)
    graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
    scatters = [node for graph in graphs for node in graph.nodes if _needs_copy(node)]
    if not scatters:
        return mode
    fired(__name__)
    for node in scatters:
        with node.graph.inserting_before(node):
            dense = {"memory_format": torch.contiguous_format}
            copy = node.graph.call_function(aten.clone.default, node.args[:1], dense)
        with mode:
            copy.meta = {**node.meta, "val": node.args[0].meta["val"].clone(**dense)}
        copy.meta.pop("eager_input_vals", None)
        node.update_arg(0, copy)
        node.graph.owning_module.recompile()
    mode = stock(module, *args, **kwargs)
    for graph in graphs:
        _renew_output_strides(graph.output_node())
    return mode


def _needs_copy(node: Node) -> bool:
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
        return False
    if op.overloadpacket not in _SCATTERS and op not in reinplace.inplaceable_ops:
        return False
    target = node.args[0].meta.get("val") if isinstance(node.args[0], Node) else None
    return isinstance(target, torch.Tensor) and _overlaps(target.shape, target.stride())


def _overlaps(sizes: Any, strides: Any) -> bool:
    known = statically_known_true
    steps = [x for x in zip(sizes, strides, strict=True) if not known(x[0] <= 1)]
    return any(known(stride == 0) for _, stride in steps) or any(
        known(inner <= outer) and known(outer < inner * size)
        for (size, inner), (_, outer) in itertools.permutations(steps, 2)
    )


def _renew_output_strides(output: Node) -> None:
    """Replace the traced strides of results that overlap, since Inductor would reproduce them."""
    recorded = output.meta.get("original_output_strides")
    if recorded is None or not isinstance(output.args[0], list | tuple):
        return
    renewed = list(recorded)
    for at, (result, strides) in enumerate(zip(output.args[0], recorded, strict=False)):
        value = result.meta.get("val") if isinstance(result, Node) else None
        if isinstance(value, torch.Tensor) and strides and _overlaps(value.shape, strides):
            renewed[at] = value.stride()
    output.meta["original_output_strides"] = renewed
