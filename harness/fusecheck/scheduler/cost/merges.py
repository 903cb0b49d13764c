"""What a kernel costs, counted in bytes that the memory could have moved in the same time.

A rough model that needs no timing. Its constants were measured on an H100, and scale with the
number of SMs.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from ..blocks.device import WARP, Device
from ..blocks.dims import Role
from ..blocks.ir import Bitcast, Cast, Constant, Load, Value, is_expensive
from ..blocks.kernels import Kernels, stored_by
from ..blocks.node import BlockNode
from ..blocks.program import estimate
from ..blocks.tiling import SECTOR_BYTES, Tiling
from ..blocks.trace import Nest, nests_of
from ..blocks.traffic import elements_of, traffic

log = logging.getLogger("fusecheck.scheduler")

_LAUNCH_BYTES_PER_SM = 36_000
_MARGIN = 0.97
_LOOP_BANDWIDTH_SHARE = 0.63
"""The share of the SMs that it takes to match the memory, if each runs one loop."""
_CACHE_HIT_PRICE = 0.5
_INSTRUCTIONS_PER_BYTE = 10
_CODE_BYTES_PER_SM = 90
"""What an instruction of a thread's unrolled code adds to the time of the first program."""
_USUAL_LENGTH = 1000
"""The instructions that the price of a launch covers."""


def is_profitable(kernels: Kernels, units: Iterable[Sequence[Any]]) -> bool:
    """Whether `kernels` cost less than `units`: scheduler nodes, each with its later levels."""
    before, after = sum(map(_of_unit, units)), _of_blocks(kernels)
    log.debug("merged, they would cost %d against %d", after, before)
    return after < _MARGIN * before


def persistent_is_profitable(tiling: Tiling) -> bool:
    """Whether a persistent reduction beats Inductor's looped one, which reloads in each pass."""
    program = tiling.program
    persistent = [axis for dim in tiling.dims if dim.role is Role.PERSISTENT for axis in dim.axes]
    strides = [program.axes.strides(access.index) for access in program.large_accesses]
    # Rows that do not lie along memory are left to Inductor's autotuning.
    if tiling.loop or not all(any(each.get(axis) == 1 for axis in persistent) for each in strides):
        return False
    passes = len(program.passes(persistent))
    if passes != 2 or not program.is_cheap:
        return passes > 1
    # A looped kernel's second pass hits L2. That beats a persistent row whose registers allow one
    # block for each SM, and is free on a full GPU if only one input is read again.
    fills_sm = 4 * tiling.block > tiling.device.registers
    inputs = sum(isinstance(access, Load) for access in program.large_accesses)
    is_busy = estimate(tiling.programs) >= 2 * tiling.device.sm_count
    return not fills_sm and not (inputs == 1 and is_busy)


def _of_unit(parts: Sequence[Any]) -> float:
    is_ours = len(parts) == 1 and isinstance(parts[0], BlockNode)
    return _of_blocks(parts[0].kernels) if is_ours else _of_stock(parts)


def _of_stock(parts: Sequence[Any]) -> float:
    nodes = [node for part in parts for node in part.get_nodes()]
    device, nests = Device.of(parts[0].get_device()), nests_of(nodes)
    sizes = traffic(nests, stored_by(nodes))
    work = sum(
        _instructions(value) * elements_of(nest, value.axes | value.reduced)
        for nest in nests
        for value in nest.values
    )
    rows = max(estimate(part.group[1][0]) if part.is_reduction() else math.inf for part in parts)
    moved, read = sum(sizes.values()), _read(nests, sizes)
    if _takes_second_pass(nests) and not _stays_in_cache(device, read, rows):
        moved += read
    # Nodes of one kernel repeat each other's work, which the kernel does once.
    return _time(device, moved, work / len(nests), rows) + len(parts) * _launch(device)


def _of_blocks(kernels: Kernels) -> float:
    workspace = 4 * estimate(kernels.workspace_width * kernels.main.splits)
    return sum(_of_tiling(tiling, workspace * _CACHE_HIT_PRICE) for tiling in kernels.all)


def _of_tiling(tiling: Tiling, workspace_bytes: float) -> float:
    program, device = tiling.program, tiling.device
    sizes = traffic(program.nests, {store.buffer for store in program.stores})
    moved = sum(sizes.values()) + workspace_bytes
    for access in program.large_accesses:
        if not access.lookups and 1 in program.axes.strides(access.index).values():
            moved += sizes[access.buffer] * max(0, SECTOR_BYTES / tiling.run_of(access) - 1)
    programs, passes, through_sms = max(1, estimate(tiling.programs)), 1, 0.0
    if tiling.loop and tiling.loop.role is Role.LOOPED:
        passes = len(program.passes(tiling.loop.axes))
        read = _read(program.nests, sizes)
        again = (passes - 1) * read
        through_sms = (moved + again) * _LOOP_BANDWIDTH_SHARE * device.sm_count / programs
        moved += again * (_CACHE_HIT_PRICE if _stays_in_cache(device, read, programs) else 1)

    def padded(value: Value) -> int:
        dims = tiling.dims_of(value.axes | value.reduced | program.parallel)
        return math.prod(estimate(dim.blocks) * dim.block for dim in dims)

    work = sum(_instructions(value) * padded(value) for value in program.values)
    time = _time(device, moved, work * (1 + passes) / 2, programs)
    return max(time, through_sms, _first_program(tiling)) + _launch(device)


def _first_program(tiling: Tiling) -> float:
    """A thread's elements are unrolled, so a large block of expensive ops is long code."""
    length = sum(
        _instructions(value) * tiling.block_of(value.axes | value.reduced)
        for value in tiling.program.values
    ) / (WARP * tiling.warps)
    return max(0, length - _USUAL_LENGTH) * _CODE_BYTES_PER_SM * tiling.device.sm_count


def _read(nests: Sequence[Nest], sizes: Counter[str]) -> int:
    inputs = {load.buffer for nest in nests for load in nest.loads}
    return sum(sizes[name] for name in inputs - {nest.store.buffer for nest in nests})


def _takes_second_pass(nests: Sequence[Nest]) -> bool:
    """Whether a reduction's result is spread over a row again."""
    results = {nest.store.buffer for nest in nests if nest.reduced}
    return any(
        load.buffer in results and len(load.axes) < len(nest.sizes)
        for nest in nests
        for load in nest.loads
    )


def _stays_in_cache(device: Device, read: int, programs: float) -> bool:
    """Whether what the running programs have read is still there for their next pass."""
    in_use = read * min(1, 2 * device.sm_count / max(programs, 1))
    return 2 * in_use < device.cache_bytes


def _time(device: Device, moved: float, instructions: float, programs: float) -> float:
    """Half of the SMs are enough to saturate DRAM."""
    busy = min(1, max(programs, 1) / device.sm_count)
    return max(moved / min(1, 2 * busy), instructions / _INSTRUCTIONS_PER_BYTE / busy)


def _launch(device: Device) -> float:
    return _LAUNCH_BYTES_PER_SM * device.sm_count


def _instructions(value: Value) -> int:
    return 0 if isinstance(value, Constant | Cast | Bitcast) else 10 if is_expensive(value) else 1
