"""Questions about the scheduler's nodes and Inductor's options that several packages ask."""

from collections.abc import Iterable

from torch._inductor import config

from .protocols import Snode

STOCK_NESTED = ("FusedNestedReductions", "FusedStagedReduction")
STOCK_MIX_ORDER = "FusedMixOrderReductions"
STOCK_COMPOSITES = (STOCK_MIX_ORDER, *STOCK_NESTED)


def option(name: str, default: bool) -> bool:
    """An Inductor option, or `default` on a release that lacks it."""
    return bool(getattr(config, name) if name in config._config else default)


def unfused(parts: Iterable[Snode]) -> list[Snode]:
    """The nodes within `parts`, in an order in which they can run."""
    return sorted({x for part in parts for x in part.get_nodes()}, key=lambda x: x.min_order)
