"""The demand of torch's attention, by its backend."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ...costs.machine import Machine
from ..launch import Launch
from .demand import Demand, cached, idle_in_last_wave, named, shortfall
from .sizes import Sized

_BACKEND = re.compile(r"\b(?:_scaled_dot_product_)?(cudnn|flash|efficient|flex)_attention")
_TILE = 128


def backend_of(launch: Launch) -> str | None:
    """The attention backend of a launch, or None.

    A wrapper that adds a random state hides the op's name, so its code and arguments must tell.
    """
    if launch.ops == ["graphsafe_run_with_rng_state"] and len(launch.operands) > 2:
        found = _BACKEND.search(launch.code)
        return found[1] if found else "cudnn" if "is_causal" in launch.arguments else None
    return next((found[1] for found in map(_BACKEND.match, launch.ops) if found), None)


@dataclass(frozen=True)
class Attention:
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    head: int
    is_causal: bool
    backend: str = ""
    """One of torch's backends. Empty means FlashAttention 3, whose timings are published."""
    is_backward: bool = False

    @property
    def way(self) -> str:
        return "backward" if self.is_backward else "decode" if self.queries <= 16 else "forward"


def demands_of(call: Sized, machine: Machine) -> list[Demand]:
    launch, backend = call.launch, backend_of(call.launch)
    is_backward = any("backward" in op for op in launch.ops)
    operands = call.operands[is_backward and backend != "flex" :]
    if len(operands) < 3 or any(len(x) != 4 for x in operands[:3]):
        return []
    (batch, heads, queries, head), (_, key_heads, keys, _) = operands[:2]
    is_causal = "is_causal" in launch.arguments
    if backend == "flex":  # The mask is data. Most masks leave out about half of the blocks.
        is_causal = "HAS_FULL_BLOCKS : tl.constexpr = True" in launch.code
    sizes = batch, heads, key_heads, queries, keys, head
    attention = Attention(*sizes, is_causal, backend or "", is_backward)
    dense = min(call.widths) * sum(map(math.prod, (operands[0], *operands[:3])))
    beyond_dense = call.bytes - 2 * dense - 4 * batch * heads * (queries + 32)
    forms = {
        "mask": beyond_dense >= queries * keys if is_backward else len(operands) > 3,
        "dropout": "dropout_p" in launch.arguments,
        "fp32": min(call.widths) > 2,
    }
    return [demand(attention, call.bytes, machine, [x for x in forms if forms[x]])]


def demand(x: Attention, moved: float, machine: Machine, forms: Sequence[str] = ()) -> Demand:
    heads, queries = x.heads, x.queries
    if x.way == "decode":  # The queries that share their keys go into one tile.
        heads, queries = x.key_heads, queries * max(1, x.heads // x.key_heads)
    rows, columns = math.ceil(queries / _TILE), math.ceil(x.keys / _TILE)
    diagonal = min(rows, columns) * (x.is_causal and x.way != "decode")
    tiles = diagonal * (diagonal + 1) / 2 + (rows - diagonal) * columns
    padded, blocks = math.ceil(x.head / 32) * 32, x.batch * heads * rows
    flops = 4 * x.batch * heads * tiles * _TILE**2 * padded * (2.5 if x.is_backward else 1)
    shape = {
        "whole rows": not x.is_causal and x.way != "decode",
        "shared keys": math.log(x.heads / x.key_heads),
        "small heads": max(0, math.log(128 / padded)),
        "large heads": max(0, math.log(padded / 128)),
        "uneven heads": x.head.bit_count() > 1,
        "short": shortfall(x.keys, 512),
        "few blocks": shortfall(blocks, machine.device.sm_count),
        "last wave": idle_in_last_wave(blocks, machine),
        "cached": cached(moved, machine),
    }
    kinds = ["attention decode" if x.way == "decode" else "attention"]
    kinds += [f"attention {x.backend}", f"attention {x.backend} {x.way}"] * bool(x.backend)
    features = named("attention", *kinds, *["attention backward"] * x.is_backward)
    features |= named(*(f"attention {form}" for form in forms))
    for kind in kinds:
        features |= named(*(f"{kind}: {form}" for form in forms))
        features |= {f"{kind}: {name}": float(power) for name, power in shape.items() if power}
    compute = flops / machine.flops_per_microsecond("bf16")
    serial = compute / blocks * machine.device.sm_count
    if x.way == "decode":  # The keys of one row of tiles are split among the SMs that are free.
        compute, serial = compute / 2, serial / max(1, machine.device.sm_count // blocks) / 2
    return Demand(features, moved / machine.device.bytes_per_microsecond, compute, serial)
