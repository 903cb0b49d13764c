"""The time of a matmul of few tokens, which is mostly that of loading its weights."""

import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path

from .device import Device
from .work import Work

CONSTANTS_FILE = Path(__file__).with_name("few_tokens.json")
CUBLAS, ONE_TOKEN = "cublas", "one_token"
WARP_MMA, GROUP_MMA = "warp_mma", "group_mma"
"""Tensor cores as each warp drives them, and as Hopper's groups of four warps do."""
KINDS = CUBLAS, ONE_TOKEN, WARP_MMA, GROUP_MMA
_WARPS_OF_AN_SM = 48


@functools.cache
def fitted() -> Mapping[str, float]:
    constants: Mapping[str, float] = json.loads(CONSTANTS_FILE.read_bytes())
    return constants


def microseconds(work: Work, device: Device, c: Mapping[str, float] | None = None) -> float:
    """A launch, plus a soft maximum of what DRAM, one SM and one program's loop each take."""
    c = c or fitted()
    moved = work.read + work.written
    dram = moved / (c[f"{work.kind}_bandwidth"] * device.bytes_per_microsecond)
    if work.kind == CUBLAS:
        # A small weight gives cuBLAS too few programs to hide a long loop.
        loop = (
            c["cublas_loop"] * min(work.depth, c["cublas_depth"]) / (1 + moved / c["cublas_small"])
        )
        return c["cublas_launch"] + dram * (1 + c["cublas_token"] * work.tokens) + loop
    per_sm = math.ceil(work.rows / device.sm_count)
    resident = min(device.shared_bytes // max(work.shared, 1), _WARPS_OF_AN_SM // work.warps)
    waves = math.ceil(per_sm / max(1, resident))
    asked = (moved + c["reread"] * work.reread) / c["bytes_per_cycle"]
    computed = c[f"{work.kind}_op"] * sum(work.ops.values())
    sm = per_sm * (asked + computed) / work.rows
    if work.kind == ONE_TOKEN:
        loop = c["one_token_step"] * work.steps
    else:
        loop = c[f"{work.kind}_loop"] * work.depth * (1 + c["token"] * work.tokens)
        loop += computed / work.rows * c["op_in_loop"]
    cycles = (sm, waves * loop)
    terms = dram, *(x / device.cycles_per_microsecond for x in cycles)
    busy = sum(x ** c["sharpness"] for x in terms) ** (1 / c["sharpness"])
    before = waves * (c["statistics"] * bool(work.early_steps) + c["early_step"] * work.early_steps)
    return float(c[f"{work.kind}_launch"] + before + busy)
