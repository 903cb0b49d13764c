"""The demand of torch's attention, by its backend."""

import math
import re

from ...costs.machine import Machine
from ..launch import Launch
from .demand import Demand, cached, idle_in_last_wave, named, shortfall
from .sizes import Sized

_BACKEND = re.compile(r"\b(?:_scaled_dot_product_)?(cudnn|flash|efficient|flex)_attention")
_TILE = 128


def backend_of(launch: Launch) -> str | None:
    """The op that only adds a random state to a call does not name that call."""
    if launch.ops == ["graphsafe_run_with_rng_state"] and len(launch.operands) > 2:
        found = _BACKEND.search(launch.code)
        return found[1] if found else "cudnn" if "is_causal" in launch.arguments else None
    return next((found[1] for found in map(_BACKEND.match, launch.ops) if found), None)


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
    rows, columns = math.ceil(queries / _TILE), math.ceil(keys / _TILE)
    diagonal = min(rows, columns)
    tiles = (
        diagonal * (diagonal + 1) / 2 + (rows - diagonal) * columns if is_causal else rows * columns
    )
    padded = math.ceil(head / 32) * 32
    flops = 4 * batch * heads * tiles * _TILE**2 * padded * (2.5 if is_backward else 1)
    way = "backward" if is_backward else "decode" if queries <= 16 else "forward"
    kind = f"attention {backend} {way}"
    features = named("attention", f"attention {way}", f"attention {backend}", kind)
    dense = min(call.widths) * sum(map(math.prod, (operands[0], *operands[:3])))
    rest = (
        call.bytes
        - dense * (1 + is_backward)
        - 4 * batch * heads * (queries + 32) * (way != "decode")
    )
    forms = {
        "causal": is_causal,
        "mask": len(operands) > 3 if not is_backward else rest >= queries * keys,
        "dropout": "dropout_p" in launch.arguments,
        "shared keys": math.log(heads / key_heads),
        "fp32": min(call.widths) > 2,
        "small heads": max(0, math.log(128 / padded)),
        "large heads": max(0, math.log(padded / 128)),
        "uneven heads": head.bit_count() > 1,
        "short": shortfall(keys, 512),
        "few blocks": shortfall(batch * heads * rows, machine.device.sm_count),
        "last wave": idle_in_last_wave(batch * heads * rows, machine),
        "cached": cached(call.bytes, machine),
    }
    for prefix in (f"attention {backend}", kind):
        features |= {f"{prefix}: {name}": float(power) for name, power in forms.items() if power}
    rate = machine.flops_per_microsecond("bf16")
    serial = flops / (batch * heads * rows) / rate * machine.device.sm_count
    compute = flops / rate / (4 if way == "decode" else 1)
    return [Demand(features, call.bytes / machine.device.bytes_per_microsecond, compute, serial)]
