"""The other values of its dynamic sizes at which a kernel must not lose."""

from collections.abc import Iterable

import sympy
from torch._inductor.virtualized import V

from ..blocks.dims import Dim, Role
from ..blocks.kernels import Kernels
from ..blocks.program import estimate

_FACTOR = 16


def other_sizes(kernels: Kernels) -> list[dict[sympy.Symbol, int]]:
    """The sizes to try: all scaled up, all scaled down, and then ever fewer rows down to one."""
    if kernels.only_for:
        return []  # The kernel is planned for the most tokens that it gets, and fewer only help it.
    dims = [dim for tiling in kernels.launches[0] for dim in tiling.dims]
    usual = {symbol: estimate(symbol) for symbol in _symbols_of(dims)}
    found = [
        {symbol: _within_range(symbol, x * _FACTOR) for symbol, x in usual.items()},
        {
            symbol: _within_range(symbol, max(x // _FACTOR, min(x, 8)))
            for symbol, x in usual.items()
        },
    ]
    widths = _symbols_of(dim for dim in dims if dim.role in (Role.PERSISTENT, Role.LOOPED))
    rows = {symbol: x for symbol, x in usual.items() if symbol not in widths}
    while rows != (fewer := {s: _within_range(s, x // _FACTOR) for s, x in rows.items()}):
        found.append(rows := fewer)
    return [sizes for at, sizes in enumerate(found) if sizes != usual and sizes not in found[:at]]


def _symbols_of(dims: Iterable[Dim]) -> set[sympy.Symbol]:
    known = V.graph.sizevars.shape_env.var_to_range
    return {x for dim in dims for x in dim.size.free_symbols if x.is_integer and x in known}


def _within_range(symbol: sympy.Symbol, wanted: int) -> int:
    bounds = V.graph.sizevars.shape_env.var_to_range[symbol]
    # torch compiles again for a size of 1, but vLLM drops that guard.
    least = 1 if bounds.lower <= 2 else bounds.lower
    return int(min(max(wanted, least), bounds.upper))
