"""Whether block kernels beat the kernels that they would replace."""

import logging
import math
from collections.abc import Iterable, Sequence

from ...costs.device import Device
from ...costs.model import fitted, microseconds
from ...costs.work import Work
from ..blocks.dims import Role
from ..blocks.dtypes import TRIGONOMETRY
from ..blocks.ir import Load, is_expensive
from ..blocks.kernels import Kernels, stored_by
from ..blocks.node import BlockNode
from ..blocks.program import estimate, supposing
from ..blocks.tiling import Tiling
from ..compat.nodes import STOCK_MIX_ORDER
from ..compat.protocols import Snode
from . import blocks, matmuls, stock
from .other_sizes import other_sizes

log = logging.getLogger("fusecheck.scheduler")


def gain(kernels: Kernels, units: Iterable[Sequence[Snode]], doubt: float = 1) -> float:
    """The microseconds that `kernels` save beyond the model's error. Above 0, they are wanted.

    `units` are the scheduler's nodes that they replace, each with its later levels. `doubt` is the
    share of the error that counts, since it mostly cancels between kernels that do the same work.
    """
    if not _is_understood(kernels):
        return -math.inf
    parts = list(dict.fromkeys(part for unit in units for part in unit))
    before, after = _times(kernels, parts)
    log.debug("merged, they would take %.1f microseconds against %.1f", after, before)
    if before > after and _loses_at_other_sizes(kernels, parts):
        return -math.inf
    return before - after * (1 + doubt * fitted()["error"])


def best_of(
    candidates: Iterable[Kernels], parts: Sequence[Snode], doubt: float
) -> tuple[float, Kernels | None]:
    """The candidate that the model finds fastest, and its gain over `parts`."""
    best = min(candidates, key=lambda kernels: _times(kernels, ())[1], default=None)
    return gain(best, [parts], doubt) if best else -math.inf, best


def _loses_at_other_sizes(kernels: Kernels, parts: Sequence[Snode]) -> bool:
    for sizes in other_sizes(kernels):
        with supposing(sizes):
            theirs, ours = _times(kernels, parts)
        log.debug("at %s, %.1f against %.1f", sizes, ours, theirs)
        if ours > theirs * (1 + fitted()["error"]) + fitted()["block_launch"]:
            return True
    return False


def _is_understood(kernels: Kernels) -> bool:
    """Whether the cost model can be trusted for a kernel of this form."""
    tiling, program = kernels.main, kernels.main.program
    if program.dots:
        return True
    if tiling.loop is None:
        return tiling.has_vectors or not _is_short_of_registers(tiling)
    # Triton changes layouts at every step of a loop that gathers or rotates.
    work = blocks.works_of(kernels)[0]
    if tiling.loop.role is Role.LOOPED:
        gathers = work.scalars >= work.elements or any(map(tiling.lies_across, program.loads))
        rotates = any(op in work.ops for op in TRIGONOMETRY)
        return program.repeating_axis is None and (tiling.is_long_row or not (gathers or rotates))
    # Triton also changes layouts behind a pool with overlapping windows or another layout.
    is_gathered = work.scattered > work.elements or any(map(tiling.steps_over_lanes, program.loads))
    return program.reduces_rows or not (work.transposed or is_gathered)


def _is_short_of_registers(tiling: Tiling) -> bool:
    """Whether an expensive row fills its SM, with no registers left for padding or scalar loads."""
    return tiling.fills_sm and not tiling.program.is_cheap


def _times(kernels: Kernels, parts: Sequence[Snode]) -> tuple[float, float]:
    device: Device = kernels.main.device
    sides = [work for part in parts for work in works_of(part)], blocks.works_of(kernels)
    before, after = (sum(microseconds(work, device) for work in side) for side in sides)
    return before, after


def works_of(node: Snode) -> list[Work]:
    """The work of each kernel that one of the scheduler's nodes becomes."""
    if isinstance(node, BlockNode):
        return blocks.works_of(node.kernels)
    if node.is_extern():
        return [matmuls.work_of_call(node)]
    is_mix_order = type(node).__name__ == STOCK_MIX_ORDER
    # The column sums reuse what the row nodes load and compute, so only the latter count.
    nodes = (node.node1 if is_mix_order else node).get_nodes()
    work = stock.work_of(nodes, stored_by(node.get_nodes()), estimate)
    if is_mix_order:
        stock.as_mix_order(work, estimate(node.group[1][0]))
    return [work]


def is_bound_by_bytes(node: Snode) -> bool:
    """Whether a stock kernel is so near a plain copy that no other form could clearly beat it."""
    (work,), device = works_of(node), Device.of(node.get_device())
    copy = Work("pointwise", work.elements, work.elements, work.read, work.written)
    return microseconds(work, device) < (1 + 2 * fitted()["error"]) * microseconds(copy, device)


def persistent_is_profitable(kernels: Kernels, node: Snode) -> bool:
    """Whether a persistent reduction beats Inductor's looped one, which reloads in each pass."""
    tiling, program = kernels.main, kernels.main.program
    persistent = [axis for dim in tiling.dims if dim.role is Role.PERSISTENT for axis in dim.axes]
    strides = [program.axes.strides(access.index) for access in program.large_accesses]
    # Rows that do not lie along memory are left to Inductor's autotuning.
    if tiling.loop or not all(any(each.get(axis) == 1 for axis in persistent) for each in strides):
        return False
    passes = program.loading_passes(persistent)
    before, after = _times(kernels, [node])
    if len(passes) < 2 or after > before * (1 + fitted()["error"]):
        return False
    if _is_short_of_registers(tiling) and (tiling.filled_share < 0.75 or not tiling.has_vectors):
        return False
    if _loses_at_other_sizes(kernels, [node]):
        return False
    # A loop computes an expensive op twice if a reduction waits for it, even in an online softmax.
    reducing = (each for each in passes if any(value.reduced for value in each))
    if len(passes) > 2 or any(is_expensive(value) for each in reducing for value in each):
        return True
    # A looped kernel's second pass hits L2. That beats a persistent row whose registers allow one
    # block for each SM, and is free on a full GPU if only one input is read again.
    wanted = program.large_accesses if program.is_cheap else {*passes[0]} & {*passes[1]}
    inputs = sum(isinstance(x, Load) and x in program.large_accesses for x in wanted)
    is_busy = estimate(tiling.programs) >= 2 * tiling.device.sm_count
    return not tiling.fills_sm and not (inputs == 1 and is_busy)
