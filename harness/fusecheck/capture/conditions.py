"""The conditions under which a graph runs: the sizes that it serves, and CUDA graphs."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import sympy
from torch._inductor import config

from ..plan import Graph
from .sizes import Sizes

_USUAL_LOWER_BOUND, _NO_LIMIT, _INDEX_LIMIT = 2, 1 << 20, (1 << 31) - 1


def guards_of(graph: Any, sizes: Sizes) -> list[str]:
    """A backward has none of its own, since its forward's hold for it."""
    return [] if graph.is_backward else sorted(set(_guards(graph, sizes)))


def _guards(graph: Any, sizes: Sizes) -> Iterator[str]:
    shape_env = graph.sizevars.shape_env
    given = (x for x in graph.graph_inputs.values() if isinstance(x, sympy.Expr))
    symbols = {x for size in given for x in sizes.simple(size).free_symbols if x.is_integer}
    symbols &= shape_env.var_to_range.keys()
    for symbol in sorted(symbols, key=sizes.age):
        bounds = shape_env.var_to_range[symbol]
        if bounds.lower > _USUAL_LOWER_BOUND:
            yield f"{sizes.formula(symbol)} >= {bounds.lower}"
        if bounds.upper < _NO_LIMIT:
            yield f"{sizes.formula(symbol)} <= {bounds.upper}"
    for guard in {sizes.simple(guard.expr) for guard in shape_env.guards} if symbols else ():
        is_for_indices = any(abs(x) >= _INDEX_LIMIT for x in guard.atoms(sympy.Integer))
        if guard.free_symbols and guard.free_symbols <= symbols and not is_for_indices:
            if shape_env.bound_sympy(guard).lower is sympy.true:
                continue  # The bounds above say as much.
            if guard.is_Relational:
                yield f"{sizes.formula(guard.lhs)} {guard.rel_op} {sizes.formula(guard.rhs)}"
            else:
                yield sizes.formula(guard)


def add_cuda_graphs(
    graph: Graph, compiled: Any, static_inputs: Collection[int], left_out: Sequence[str]
) -> None:
    """For a graph that asked for them. `left_out` has the ops outside Inductor's partitions."""
    partitions = compiled.partition_maps if config.graph_partition else None
    failures = getattr(compiled.cudagraph_info, "cudagraph_fail_reasons", ())
    if reason := compiled.disabled_cudagraphs_reason or ", ".join(failures):
        # What follows the cause names a node or a line.
        cause = reason.replace("skipping cudagraphs due to ", "")
        graph.not_in_cuda_graphs = re.split(r" \(|[.:;\n]", cause)[0].strip() or "unknown"
        return
    # torch finds this out only as the graph runs, piece by piece.
    changed = set(compiled.mutated_input_idxs) - set(static_inputs)
    pieces = [changed] if partitions is None else [x.input_index_mapping for x in partitions]
    graph.cuda_graphs = sum(changed.isdisjoint(inputs) for inputs in pieces)
    reasons = ["a mutated input whose address is not static"] * (graph.cuda_graphs < len(pieces))
    reasons += sorted(set(left_out)) if partitions is not None else []
    graph.not_in_cuda_graphs = ", ".join(reasons)
