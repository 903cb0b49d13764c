"""From a kernel's work to microseconds. docs/costs.md explains the terms and their fit."""

import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path

from . import few_tokens
from .device import WARP, Device
from .work import Work

CONSTANTS_FILE = Path(__file__).with_name("constants.json")
Constants = Mapping[str, float]
_LANES = 128
"""The instructions that an SM can start in a cycle, for one thread each."""
_SAFE_REGISTERS = 192
"""The most of a thread's 255 registers for data. Addresses and temporaries need the rest."""
_OP_CLASSES = {
    "free": "constant getitem identity to_dtype_bitcast load_seed check_bounds",
    "cast": "to_dtype",
    "division": "truediv div_rn reciprocal sqrt rsqrt exp exp2 sigmoid",
    "special": "erf erfc tanh log log2 log10 log1p expm1 pow sinh cosh atan atan2 lgamma fmod",
    "trigonometry": "sin cos tan",
    "integer_division": "dynamic_div floordiv truncdiv mod remainder",
    "random": "rand randn randint64 rand_eager",
    **{name: name for name in ("index_div", "reduction", "welford", "online_softmax", "scan")},
    **{name: name for name in ("online_sum", "to_float64", "indirect", "sort", "across_warps")},
    "comparison": "index lt le gt ge eq ne and_ or_ minimum maximum",
}
_FUNCTIONS = ("special", "trigonometry", "random")
"""These classes cost the same in each kind of kernel. Others are partly shared among elements."""
_CLASS_OF = {op: name for name, ops in _OP_CLASSES.items() for op in ops.split()}


def class_of(op: str) -> str:
    return _CLASS_OF.get(op, "simple")


@functools.cache
def fitted() -> Constants:
    constants: Constants = json.loads(CONSTANTS_FILE.read_bytes())
    return constants


def microseconds(work: Work, device: Device, c: Constants | None = None) -> float:
    if work.kind in few_tokens.KINDS:
        return few_tokens.microseconds(work, device)
    c = c or fitted()
    sms, warps = _parallelism(work, device, c)
    terms = _memory(work, device, sms, warps, c), _instructions(work, device, sms, warps, c)
    overlap = 1 + c["overlap"]
    busy = sum(term**overlap for term in terms) ** (1 / overlap)
    spilling = 1 + c["spill"] * max(0, work.registers - _SAFE_REGISTERS) / _SAFE_REGISTERS
    return float(c["launch"] + busy * spilling + _latency(work, c))


def _parallelism(work: Work, device: Device, c: Constants) -> tuple[float, float]:
    """The SMs that are busy on average, and the warps that each has to hide latency with."""
    if work.kind == "block":
        registers = min(255, c["base_registers"] + work.registers) * WARP * work.warps
        resident = max(1, min(device.registers / registers, 64 / work.warps, 32))
        programs, warps = work.rows, work.warps * (1 + c["pipelining"] * work.is_pipelined)
    else:
        row = work.elements / max(work.rows, 1)
        if work.kind == "pointwise":
            programs, warps = work.elements / 512, 4
        elif work.kind == "columns":
            programs, warps = work.rows / c["columns_in_a_block"], 8
        else:
            programs, warps = work.rows, min(16, max(1, row / 256))
        programs, resident = max(programs, 1), c["resident_warps"] / warps
    per_sm = programs / device.sm_count
    # In the last wave some SMs are idle.
    sms = (
        device.sm_count
        * per_sm
        / (max(1, per_sm) + c["tail"] * (per_sm > 1) * (math.ceil(per_sm) - per_sm))
    )
    return sms, warps * min(resident, max(1, per_sm))


def _memory(work: Work, device: Device, sms: float, warps: float, c: Constants) -> float:
    once = work.read + c["write"] * work.written
    # What the launch before has written is still in L2, and so is a row between two passes.
    cached = c["cached"] / (1 + (once / (c["cache_share"] * device.cache_bytes)) ** 2)
    in_flight = work.read * min(1, c["rows_in_flight"] * device.sm_count / max(work.rows, 1))
    missed = 1 / (1 + (c["cache_share"] * device.cache_bytes / max(in_flight, 1)) ** 2)
    moved = once * (1 - cached) + work.reread * (c["cache_hit"] + missed * c["cache_miss"])
    moved += c["transposed"] * work.transposed + c["atomic"] * work.atomics
    moved += c["narrow"] * work.narrow + c["straddling"] * work.straddling
    moved += c["collision"] * work.collisions
    moved += c["partial_store"] * work.partial_stores + c["half_collision"] * work.half_collisions
    moved += c["scattered"] * work.scattered + c["vector"] * work.vector_bytes
    dram = moved * c.get(work.kind, 1) / (c["bandwidth"] * device.bytes_per_microsecond)
    # An SM can only have so much under way.
    per_sm = c["bytes_per_cycle"] * warps / (warps + c["warps_for_memory"])
    asked = once + work.reread + c["scalar_request"] * work.scalars
    through_sms = asked / (per_sm * sms * device.cycles_per_microsecond)
    return float((dram**4 + through_sms**4) ** 0.25)


def _instructions(work: Work, device: Device, sms: float, warps: float, c: Constants) -> float:
    classes = ((class_of(op), count) for op, count in work.ops.items())
    costs = [(name in _FUNCTIONS, c[name] * count) for name, count in classes if name != "free"]
    issued = sum(cost for is_function, cost in costs if not is_function)
    issued += c["scalar"] * work.scalars + c["vector_issue"] * work.vector_bytes
    issued += c["transposed_issue"] * work.transposed + c["element"] * work.elements
    issued += c["exchange"] * _exchanges(work)
    if work.steps > 1:  # After its loop, a program adds up its threads' totals.
        issued += c["totals"] * work.ops.get("reduction", 0) / work.steps
    issued *= c.get(f"{work.kind}_issue", 1)
    issued += sum(cost for is_function, cost in costs if is_function)
    busy = warps / (warps + c["warps_for_instructions"])
    return issued / (_LANES * sms * busy * device.cycles_per_microsecond)


def _exchanges(work: Work) -> float:
    """To finish a reduction, each thread trades its part with the others of its row."""
    reduced = work.ops.get("reduction", 0) + 2 * work.ops.get("welford", 0)
    if work.kind == "block":
        per_thread = work.elements / (work.rows * work.steps * work.warps * WARP)
        return reduced / max(1, per_thread) * (work.steps == 1)
    row = max(1, work.elements / max(work.rows, 1))
    return reduced / 8 * 2 ** math.ceil(math.log2(row)) / row * (work.kind == "rows" and row <= 512)


def _latency(work: Work, c: Constants) -> float:
    """Each step of a loop waits for its loads, however few they are."""
    if work.kind == "block":
        return c["step"] * (work.steps - 1) * (not work.is_pipelined) + c["block_launch"]
    row = work.elements / max(work.rows, 1)
    steps = row / (c["column_step"] if work.kind == "columns" else 2048)
    return 0 if work.kind == "pointwise" else c["step"] * steps + c["reduction_launch"]
