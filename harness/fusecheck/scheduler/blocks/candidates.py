"""Other tilings of a kernel, among which the GPU's autotuner chooses in the first call.

They have the first tiling's grid, workspace and source. Only the warps and the loop's constants
differ, so a Plan is the same whichever wins.
"""

import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ...costs.device import WARP
from .program import estimate
from .tiling import Tiling

STEP, STAGES = "STEP", "STAGES"
"""The names of the loop's block and of its pipeline's depth in such a kernel."""
_MOST_WARPS = 32


@dataclass(frozen=True)
class Variation:
    """Factors on the first tiling's numbers."""

    warps: float = 1
    step: float = 1
    toggles_pipeline: bool = False


# In sweeps on an H100, pipelining alone changed the time up to twofold, for better or worse.
VARIATIONS = (
    *(Variation(toggles_pipeline=True), Variation(2, 2, toggles_pipeline=True)),
    *(Variation(0.5, 0.5), Variation(2, 2), Variation(0.5), Variation(2)),
)


def variants(first: Tiling) -> Iterator[Tiling]:
    """The variations of `first` that fit the device, the most promising first."""
    for variation in VARIATIONS:
        if first.loop or variation == Variation(variation.warps):
            tiling = _varied(first, variation)
            has_work = 1 <= tiling.warps <= min(_MOST_WARPS, tiling.block // WARP)
            if has_work and _has_whole_steps(tiling) and tiling.is_within_budget:
                yield tiling


def _varied(first: Tiling, variation: Variation) -> Tiling:
    tiling = copy.copy(first)
    tiling.shared_warps = int(first.warps * variation.warps) or -1
    if first.loop:
        tiling.loop = replace(first.loop, block=int(first.loop.block * variation.step))
        tiling.dims = [tiling.loop if dim is first.loop else dim for dim in first.dims]
        tiling.shared_splits = first.splits
        tiling.is_pipelined ^= variation.toggles_pipeline
    return tiling


def _has_whole_steps(tiling: Tiling) -> bool:
    loop = tiling.loop
    if loop is None:
        return True
    is_filled = loop.block >= 1 and loop.block * estimate(tiling.splits) <= estimate(loop.size)
    return is_filled and (not tiling.is_pipelined or tiling.can_pipeline(loop, resident=1))


def offered(source: str, tilings: Sequence[Tiling]) -> str:
    """Rewrite a kernel's source, which has one fixed config, to autotune among `tilings`."""
    names = [STEP, STAGES] * bool(tilings[0].loop)
    configs = ", ".join(
        f"triton.Config({dict(zip(names, (x.loop and x.loop.block, x.stages), strict=False))}, "
        f"num_warps={x.warps}, num_stages=1)"
        for x in tilings
    )
    edits = {
        r"fixed_config\((\s*)config=\{.*\},": (
            rf"cached_autotune(\1None,\1[{configs}],"
            r"\1heuristic_type=triton_heuristics.HeuristicType.FIXED,"
        ),
        r"'xnumel': '\w+'": r"\g<0>" + "".join(f", '{name}': 'constexpr'" for name in names),
        r", xnumel(?=\):)": r"\g<0>" + "".join(f", {name} : tl.constexpr" for name in names),
    }
    for pattern, text in edits.items():
        source, count = re.subn(pattern, text, source)
        if count != 1:
            raise NotImplementedError(f"this release's kernels have {count} of {pattern}")
    return source
