"""A number for a size that depends on data, which a described GPU does not have."""

from typing import Any

UNBACKED_SIZE = 8192
"""Stands in for such a size, within its bounds."""


def stand_in_within(bounds: Any) -> int:
    return int(min(max(UNBACKED_SIZE, bounds.lower), bounds.upper))


def number_for(size: Any) -> int:
    if not hasattr(size, "node"):
        return int(size)
    expr, ranges = size.node.expr, size.node.shape_env.var_to_range
    return int(expr.subs({x: stand_in_within(ranges[x]) for x in expr.free_symbols}))
