"""Which kernels are worth autotuning, and which of their tilings."""

import torch

from ...costs.model import microseconds
from ..blocks.candidates import variants
from ..blocks.kernels import Kernels
from ..blocks.tiling import Tiling
from ..compat.nodes import option
from .blocks import work_of

_LEAST_MICROSECONDS = 30
"""A shorter kernel would not repay the time that Triton takes over further tilings."""
MOST_OTHERS = 3


def other_tilings(kernels: Kernels) -> list[Tiling]:
    """For the main kernel, the most promising first."""
    first = kernels.main
    if kernels.beside or first.program.dots or _is_plain(first) or not _may_autotune():
        return []
    if _microseconds(first) < _LEAST_MICROSECONDS:
        return []
    return sorted(variants(first), key=_microseconds)[:MOST_OTHERS]


def _microseconds(tiling: Tiling) -> float:
    return microseconds(work_of(tiling), tiling.device)


def _is_plain(tiling: Tiling) -> bool:
    """Sweeps have settled the tilings of kernels that stream vectors with registers to spare."""
    gathers = any(load.lookups for load in tiling.program.loads)
    return tiling.has_vectors and not (gathers or tiling.fills_sm)


def _may_autotune() -> bool:
    """Tilings add in different orders, so the last bits of a sum depend on which one wins."""
    is_strict = torch.are_deterministic_algorithms_enabled() or option("deterministic", False)
    return option("triton.autotune_pointwise", True) and not is_strict
