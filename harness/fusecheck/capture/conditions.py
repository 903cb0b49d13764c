"""The conditions under which a graph runs: the sizes that it serves, and CUDA graphs."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import sympy
from torch._inductor import config
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from ..plan import Graph
from .sizes import Sizes

_SMALLEST, _WINDOW, _NO_LIMIT, _NEARLY_ALL = 2, 2048, 1 << 16, 0.9


def guards_of(graph: Any, sizes: Sizes) -> list[str]:
    """Describe a graph's guards by the sizes that they admit, which no respelling changes.

    Guards that relate two sizes are left out. A backward has none, since its forward's hold for it.
    """
    shape_env = graph.sizevars.shape_env
    given = (x for x in graph.graph_inputs.values() if isinstance(x, sympy.Expr))
    symbols = {x for size in given for x in sizes.simple(size).free_symbols if x.is_integer}
    if graph.is_backward or not (symbols := symbols & shape_env.var_to_range.keys()):
        return []
    guards, found = {sizes.simple(guard.expr) for guard in shape_env.guards}, list[str]()
    for symbol in sorted(symbols, key=sizes.age):
        admits = _as_test(symbol, [guard for guard in guards if guard.free_symbols == {symbol}])
        limits = _limits(sizes.number(symbol), shape_env.var_to_range[symbol], admits)
        found += (sizes.formula(symbol) + limit for limit in limits)
    return found


def _as_test(symbol: sympy.Symbol, guards: Sequence[Any]) -> Callable[[int], bool]:
    """Compile the guards to Python, as torch does, which is far faster than sympy."""
    printed = " and ".join(f"({PythonPrinter().doprint(guard)})" for guard in guards)
    test = eval(f"lambda {symbol}: {printed or True}", dict(SYMPY_INTERP))

    def admits(size: int) -> bool:
        try:
            return bool(test(size))
        except ZeroDivisionError:
            return False

    return admits


def _limits(example: int, bounds: Any, admits: Callable[[int], bool]) -> Iterator[str]:
    """Find the limits on a size by trying the small values, and those around the example."""
    lowest, highest = int(max(bounds.lower, _SMALLEST)), int(min(bounds.upper, example + _WINDOW))
    near = range(max(lowest, example - _WINDOW), highest + 1)
    tried = sorted({*range(lowest, min(lowest + _WINDOW, highest)), *near})
    if not (admitted := [*filter(admits, tried)]):
        return
    first, last = admitted[0], admitted[-1]
    if not (period := math.gcd(*(size - first for size in admitted))):
        yield f" == {first}"
        return
    yield from [f"%{period} == {first % period}"] * (period > 1)
    yield from [f" >= {first}"] * (first - period >= _SMALLEST)
    # A larger bound only keeps an index within 32 bits.
    upper = last if last + period <= highest else bounds.upper
    yield from [f" <= {upper}"] * bool(upper < _NO_LIMIT)
    possible = sum(first <= size <= last and (size - first) % period == 0 for size in tried)
    yield from [" is one of some sizes"] * (len(admitted) < _NEARLY_ALL * possible)


def add_cuda_graphs(
    graph: Graph, compiled: Any, static_inputs: Collection[int], left_out: Sequence[str]
) -> None:
    """Note how CUDA graphs take a graph. `left_out` has the ops outside Inductor's partitions."""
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
