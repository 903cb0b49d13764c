"""Which kernels are worth autotuning, and which of their tilings."""

import torch

from ...costs.model import microseconds
from ..blocks.candidates import variants
from ..blocks.kernels import Kernels
from ..blocks.tiling import Tiling
from ..compat.nodes import option
from .blocks import work_of

_LEAST_MICROSECONDS = 15
"""A shorter kernel would not repay the time that Triton takes to compile further tilings."""
_LEAST_FILLED = 0.7
MOST_OTHERS = 3


def other_tilings(kernels: Kernels) -> list[Tiling]:
    """The alternatives to the main kernel's tiling that are worth autotuning."""
    first = kernels.main
    if kernels.beside or first.program.dots or _is_plain(first) or not _may_autotune():
        return []
    if microseconds(work_of(first), first.device) < _LEAST_MICROSECONDS:
        return []
    # The cost model cannot rank them: in sweeps it often put the fastest among the last.
    return [*variants(first)][:MOST_OTHERS]


def _is_plain(tiling: Tiling) -> bool:
    """Whether the kernel streams vectors with registers to spare. Sweeps have settled those."""
    gathers = any(load.lookups for load in tiling.program.loads)
    is_heavy_row = tiling.loop is None and (
        2 * tiling.live_registers > tiling.device.registers
        or tiling.filled_share < _LEAST_FILLED
        or not tiling.program.is_cheap
    )
    return tiling.has_vectors and not (gathers or tiling.fills_sm or is_heavy_row)


def _may_autotune() -> bool:
    """Whether the options allow autotuning, which can change the last bits of a sum."""
    is_strict = torch.are_deterministic_algorithms_enabled() or option("deterministic", False)
    return option("triton.autotune_pointwise", True) and not is_strict
