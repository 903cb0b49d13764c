"""A slice up to a number that was read from data fails to compile.

Defect: a checkpointed loop over experts that takes `x[: sum(counts.tolist())]` fails with an
assertion about unbacked symbols.

Cause: while tracing, the slice's length is unknown and gets a symbol of its own. By the time of its
lowering a later check has settled it, so nothing defines that symbol. In the backward, the slice
is taken again to make its scatter in place, and the new symbol matches nothing.

Fix: define the symbols of a slice whose bounds turn out to be known, and lower such a scatter as
it is. If the sign of a bound is unknown too, or stock cannot match the source's length with the
slice's, leave the scatter to eager.

Safe because: each symbol is given the length or the offset that stock's own lowering has found.
Stock raises wherever this applies.

Upstream: prime-rl#1876.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.fx_passes import reinplace
from torch._inductor.lowering import fallback_handler
from torch._inductor.virtualized import V
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, resolve_unbacked_bindings

from ...compat.protocols import Box
from ...failures import fired
from ...lowerings.table import lowered, lowers

aten = torch.ops.aten


@lowers([aten.slice.Tensor])
def lower(node: Node, x: Box, *args: Any, **kwargs: Any) -> Box | None:
    graph = V.graph
    wanted = resolve_unbacked_bindings(graph.sizevars.shape_env, node.meta.get("unbacked_bindings"))
    if not wanted:
        return None
    earlier = len(graph.operations)
    result: Box = lowered(aten.slice.Tensor, x, *args, **kwargs)
    defined = {x for op in graph.operations[earlier:] for x in op.get_unbacked_symbol_defs()}
    for symbol, (method, *position) in wanted.items():
        if symbol.is_Symbol and symbol not in defined:
            fired(__name__)
            if method.name == "size":
                value = result.get_size()[position[0].idx]
            else:
                value = ir.as_storage_and_layout(ir.ExternKernel.realize_input(result))[1].offset
            definition = ir.DynamicSliceSize(symbol, 0, value, 1, value)
            definition.name = graph.register_buffer(definition)
            graph.register_operation(definition)
    return result


@lowers([aten.slice_scatter.default])
def lower_scatter(node: Node, target: Box, source: Box, *options: Any, **named: Any) -> Box | None:
    sizevars = V.graph.sizevars
    bounds = [
        x
        for x in (*options[1:3], named.get("start"), named.get("end"))
        if x is not None and free_unbacked_symbols(x)
    ]
    if not bounds:
        return None
    if all(
        sizevars.statically_known_geq(x, 0) or sizevars.statically_known_lt(x, 0) for x in bounds
    ):
        # The source's length may have a symbol of its own. Stock compares it with the slice's
        # length by their hints, which can differ although the lengths are equal.
        with suppress(AssertionError):
            scattered: Box = lowered(node.target, target, source, *options, **named)
            return scattered
    fired(__name__)
    return fallback_handler(node.target, add_to_fallback_set=False)(
        target, source, *options, **named
    )


def keep_scatters(stock: Callable[[Graph], None], graph: Graph) -> None:
    scatters = graph.find_nodes(op="call_function", target=aten.slice_scatter.default)
    hidden = [node for node in scatters if _cannot_be_in_place(node)]
    for node in hidden:
        fired(__name__)
        node.target = torch.slice_scatter
    stock(graph)
    for node in hidden:
        node.target = aten.slice_scatter.default


def _cannot_be_in_place(scatter: Node) -> bool:
    args, kwargs = map_arg((scatter.args, scatter.kwargs), lambda node: node.meta["val"])
    target, source, *bounds = args
    if not free_unbacked_symbols([source, *(x for x in bounds if x is not None)]):
        return False
    view = reinplace.ViewOp(aten.slice.Tensor, tuple(bounds), kwargs)
    try:
        with V.fake_mode, V.fake_mode.shape_env.ignore_fresh_unbacked_symbols():
            reinplace._generalized_scatter(target, source, [view])
    except RuntimeError:
        return True
    return False
