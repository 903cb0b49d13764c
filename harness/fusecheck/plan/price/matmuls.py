"""The demand of a matmul."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

from ...costs.device import VECTOR_BYTES
from ...costs.machine import Machine
from ..launch import UNALIGNED
from .demand import Demand, cached, idle_in_last_wave, named, shortfall
from .eager_ops import hidden_copy
from .sizes import Shape, Sized

_TAKES_BIAS_FIRST = "addmm", "baddbmm", "addbmm", "_addmm_activation"
_PADDED = "mm", "addmm", "bmm"
_OTHER_KERNELS = "unaligned", "grouped", "batched", "template"


def demands_of(call: Sized, machine: Machine) -> list[Demand]:
    """A matmul's demands. They are empty if the operands hide the product, as packed weights do."""
    if (at := _first_factor(call)) is None:
        return []
    left, right = call.operands[at : at + 2]
    batch, m, k = math.prod(left[:-2]), left[-2], left[-1]
    n = right[-1] if right[-2] == k else right[-2]
    width, launch = min(call.widths), call.launch
    is_grouped = any("grouped" in op for op in launch.ops)
    is_shared = call.bytes < width * (math.prod(left) + math.prod(right)) and not is_grouped
    if len(right) == 2 or (is_shared and launch.operands[at + 1].layout == "transposed"):
        batch, m = 1, batch * m  # One weight serves the whole batch.
    forms = ["batched"] * (batch > 1) + ["grouped"] * is_grouped
    forms += ["template"] * (launch.kind == "template") + ["bias"] * (at > 0)
    forms += ["transposed"] * (launch.operands[at].layout == "transposed")
    if call.precision == "fp8":
        forms += ["row scales"] * any(math.prod(x) > 1 for x in call.operands[at + 2 :])
        forms += ["fast sums"] * ("use_fast_accum" in launch.arguments)
    product = partial(demand, call.precision, (batch, m, n, k), machine=machine)
    moved, copies = call.bytes, []
    if at and len(call.operands[0]) > 1 and launch.ops[0] in _TAKES_BIAS_FIRST:
        # cuBLAS takes only a vector as a bias. Anything else is first copied into the result.
        is_whole = math.prod(call.operands[0]) == batch * m * n
        copies = [
            hidden_copy("vectors" if is_whole else "addresses", batch * m * n, width, machine)
        ]
        moved += width * batch * m * n * (not is_whole)
    if UNALIGNED not in launch.traits:
        return [product(moved, forms=forms), *copies]
    rows = _row_lengths(call, at, n)
    as_it_is = [product(moved, forms=[*forms, "unaligned", *["odd"] * any(x % 2 for x in rows)])]
    if (
        launch.kind != "extern"
        or launch.ops[0] not in _PADDED
        or not any(x * width % VECTOR_BYTES for x in rows)
    ):
        return as_it_is + copies
    # Outside fusecheck, Inductor pads the factors if it measures a gain.
    uneven = (x for x in (left, right) if any(side * width % VECTOR_BYTES for side in x[-2:]))
    padded = [
        product(moved, forms=forms),
        *(hidden_copy("addresses", math.prod(x), width, machine) for x in uneven),
    ]
    return min(as_it_is, padded, key=lambda each: sum(x.microseconds() for x in each)) + copies


def demand(
    precision: str, sizes: Sequence[int], moved: float, machine: Machine, forms: Sequence[str] = ()
) -> Demand:
    batch, m, n, k = sizes
    tiles = batch * math.ceil(m / 128) * math.ceil(n / 128)
    padded = batch * math.prod(math.ceil(x / 16) * 16 for x in (m, n, k))
    compute = 2 * padded / machine.flops_per_microsecond(precision)
    features = named("matmul", f"matmul {precision}")
    for form in forms:
        joint = " " if form in _OTHER_KERNELS else ": "
        features |= named(f"matmul{joint}{form}", f"matmul {precision}: {form}")
    shape = {
        "few tiles": shortfall(tiles, machine.device.sm_count),
        "last wave": idle_in_last_wave(math.ceil(tiles / 2), machine),
        "narrow": shortfall(min(m, n), 64),
        "short": shortfall(k, 512),
        "cached": cached(moved, machine),
        # The clock falls as a long matmul draws more power.
        "long": compute / (compute + 300),
    }
    others = [x for x in forms if x in _OTHER_KERNELS]
    for kind in ("matmul", *(f"matmul {x}" for x in (precision, *others))):
        features |= {f"{kind}: {name}": power for name, power in shape.items()}
    serial = min(k, 4096 + k / 16) / machine.device.cycles_per_microsecond
    return Demand(features, moved / machine.device.bytes_per_microsecond, compute, serial)


def _first_factor(call: Sized) -> int | None:
    """The position of the left factor among the operands, or None.

    A library's own op may take its result first, and its weight as a linear layer holds it.
    """
    first = int(any(op.rstrip("_") in _TAKES_BIAS_FIRST for op in call.launch.ops))
    pairs = [*enumerate(itertools.pairwise(call.operands))][first * (len(call.operands) > 2) :]

    def rank(at: int, left: Shape, right: Shape) -> tuple[bool, bool, int]:
        dtypes = {x.dtype for x in call.launch.operands[at : at + 2]}
        return len(dtypes) == 1 and min(right[-2:]) > 1, left[-1] == right[-2], -at

    fitting = [
        (rank(at, left, right), at)
        for at, (left, right) in pairs
        if min(len(left), len(right)) > 1 and left[-1] in right[-2:]
    ]
    return max(fitting)[1] if fitting else None


def _row_lengths(call: Sized, at: int, n: int) -> list[int]:
    factors = zip(call.launch.operands[at : at + 2], call.operands[at : at + 2], strict=True)
    return [n, *(shape[-2 if x.layout == "transposed" else -1] for x, shape in factors)]
