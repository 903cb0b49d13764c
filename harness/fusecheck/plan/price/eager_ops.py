"""The demand of one of torch's own kernels: an op over elements, rows or lists, or a copy."""

import math
import re

from ...costs.machine import Machine
from ..launch import PAGEABLE, UNALIGNED
from .demand import Demand, cached, named, shortfall
from .sizes import Sized

_GATHERS = "embedding", "index", "index_select", "gather", "take", "_unsafe_index"
_SCATTERS = re.compile(r"_?(index_(put|put_impl|copy|add|fill|reduce)|scatter\w*|put)_")
_FILLS = re.compile(r"(new_)?(zeros|ones|full)(_like)?|fill|zero|arange|scalar_tensor")
_REDUCES_ALL = re.compile(r"sum|mean|a?max|a?min|any|all|var|std|arg(max|min)|\w+_(norm|loss)")
_COPIES = "copy", "_to_copy", "clone", "contiguous", "to", "reshape", "flatten"
_COPIES_PIECES = "split_with_sizes_copy", "chunk_cat", "_chunk_cat", "all_gather_copy_in"
"""FSDP's kernels, which move whole vectors between a bucket and its parameters."""
_NEEDS_DENSE_ROWS = re.compile(r"layer_norm|rms_norm|softmax")
_LISTS_WRITTEN = {
    "_fused_adam": 3,
    "_fused_adamw": 3,
    "_fused_sgd": 2,
    "_fused_adagrad": 2,
    "_foreach_copy": 0,
    "_foreach_zero": 0,  # These two do not read what they write.
}
_ELEMENTS_A_CYCLE = 16
"""The elements of a plain op that one SM handles in a cycle, before the fit."""


def name_of(call: Sized) -> str:
    name = (call.launch.ops or ["copy"])[0].rstrip("_")
    return "fill" if _FILLS.fullmatch(name) else "copy" if name in _COPIES else name


def plain_demand(name: str, form: str, moved: float, elements: float, machine: Machine) -> Demand:
    device = machine.device
    features = named("eager", f"eager {name}", f"eager: {form}", f"eager {name}: {form}")
    features["eager: cached"] = features[f"eager {name}: cached"] = cached(moved, machine)
    compute = elements / (_ELEMENTS_A_CYCLE * device.sm_count * device.cycles_per_microsecond)
    return Demand(features, moved / device.bytes_per_microsecond, compute)


def demands_of(call: Sized, machine: Machine) -> list[Demand]:
    launch, name = call.launch, name_of(call)
    if launch.kind == "copy":
        kind = f"transfer {name}" + ", pageable" * (PAGEABLE in launch.traits)
        return [
            Demand(
                named("transfer", kind), call.bytes / 2 / machine.bytes_per_microsecond("host"), 0
            )
        ]
    moved = _bytes_moved(call, name)
    elements = min(moved, max(map(math.prod, (call.result, *call.operands))))
    form, row = _rows(call, name) if call.operands else (_access(call), 0)
    if name in _COPIES_PIECES:
        form, row, elements = "vectors", 0, moved / 16
    plain = plain_demand(name, form, moved, elements, machine)
    powers = {"16 bits": float(min(call.widths) <= 2), "tensors": math.log(1 + call.tensors / 32)}
    if row:
        powers["short rows"] = shortfall(row, 512)
        powers["long rows"] = shortfall(16384, row)
        powers["few rows"] = shortfall(elements / row, machine.device.sm_count)
    features = dict(plain.features)
    for kind in (f"eager: {form},", f"eager {name}: {form},"):
        features |= {f"{kind} {what}": power for what, power in powers.items() if power > 0.04}
    serial = (row or (call.tensors > 1) * min(elements, 1 << 16)) / 4
    serial /= machine.device.cycles_per_microsecond
    demands = [Demand(features, plain.memory, plain.compute, serial)]
    if _NEEDS_DENSE_ROWS.search(name):
        pairs = zip(launch.operands, call.operands, strict=True)
        copied = (math.prod(shape) for x, shape in pairs if x.layout in ("transposed", "strided"))
        demands += (hidden_copy("transposed", x, min(call.widths), machine) for x in copied)
    return demands


def hidden_copy(form: str, elements: float, width: float, machine: Machine) -> Demand:
    """The demand of the copy that an op makes of an operand which its kernel cannot take."""
    return plain_demand("copy", form, 2 * width * elements, elements, machine)


def _bytes_moved(call: Sized, name: str) -> float:
    """The bytes that an op really moves.

    A launch's own bytes count every tensor whole, and count twice one that is written in place.
    """
    op, width = (call.launch.ops or [""])[0], max(call.widths)
    whole = min(call.widths) * math.prod(call.operands[0]) if call.operands else 0
    if name in _GATHERS and call.operands:
        return min(call.bytes, 2 * width * call.elements + 8 * math.prod(call.operands[-1]))
    if _SCATTERS.fullmatch(op) and call.operands:
        return 2 * max(call.bytes - 2 * whole, min(call.widths) * math.prod(call.operands[-1]))
    if name == "nll_loss_forward" and call.operands:
        return 32 * call.operands[0][0]
    if name == "all_gather_copy_in":
        return min(call.bytes, 2 * width * call.elements)
    if name == "fill":
        return min(call.bytes, width * call.elements)
    if op.startswith(("_foreach_", "_fused_")) and op.endswith("_"):
        # These ops return nothing, so their writes are not counted yet.
        return call.bytes + _LISTS_WRITTEN.get(name, 1) * width * call.elements
    return call.bytes * (2 / 3 if op == "copy_" else 1)


def _access(call: Sized) -> str:
    launch = call.launch
    if call.tensors > 1:
        return "lists"
    if launch.access:
        return launch.access[-1]
    is_mixed = len({x for x in launch.dtypes or () if x != "bool"}) > 1
    is_irregular = launch.computes_addresses or UNALIGNED in launch.traits
    return ("addresses" if is_irregular else "vectors") + " and casts" * is_mixed


def _rows(call: Sized, name: str) -> tuple[str, int]:
    """How the op goes through its first operand, and how many elements go into one total."""
    shape, layout = call.operands[0], call.launch.operands[0].layout
    elements = math.prod(shape)
    is_last = any(x.layout == "channels_last" for x in call.launch.operands)
    if "batch_norm" in name and len(shape) > 1:
        trains = "backward" in name or "training" in call.launch.arguments
        form = "channels last" if is_last or len(shape) == 2 else "channels first"
        return form + ", fixed statistics" * (not trains), trains * elements // shape[1]
    if "group_norm" in name:
        return "rows", max(1, elements // (shape[0] * max(1, call.numbers("group")[0])))
    if "layer_norm" in name or "rms_norm" in name:
        return "rows", shape[-1]
    if {"accumulate", "deterministic"} & {*call.launch.arguments} or "dense_backward" in name:
        return "sorted indices", 0
    if name in _GATHERS or name.startswith(("index", "scatter", "embedding", "select", "slice")):
        return "indices", 0
    dims = {dim % len(shape) for dim in call.numbers("dim", -1)}
    if "dim" in call.launch.arguments or name in ("topk", "sort"):
        adjacent = 1 if is_last else len(shape) - 1 - (layout == "transposed")
        row = math.prod(shape[dim] for dim in dims)
        return "whole" if row == elements else "rows" if adjacent in dims else "columns", row
    if _REDUCES_ALL.fullmatch(name):
        return "whole", 0
    return "channels last" if is_last else "tensors", 0
