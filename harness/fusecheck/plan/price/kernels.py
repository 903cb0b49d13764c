"""The time of a generated kernel, from its work or else from what a golden file says of it."""

from ...costs.machine import Machine
from ...costs.model import microseconds
from ...costs.work import Work, scaled
from ..launch import ATOMICS
from .sizes import Sized


def from_work(kernel: Sized, machine: Machine) -> float:
    work = Work(**(kernel.launch.work or {}))
    if kernel.scale != 1 and not work.tokens:  # Weights take as long for fewer tokens.
        work = scaled(work, kernel.scale)
    return microseconds(work, machine.device)


def from_line(kernel: Sized, machine: Machine) -> float:
    launch, moved = kernel.launch, kernel.bytes
    elements = kernel.elements if launch.size.strip("?") and launch.kind != "combo" else moved / 4
    reduces = launch.kind != "pointwise" and len(kernel.result) > 1
    kind = "pointwise" if not reduces else "mix_order" if launch.kind == "mix_order" else "rows"
    work = Work(kind, elements, kernel.result[0] if reduces else elements, moved * 0.6, moved * 0.4)
    work.reread = (launch.passes - 1) * work.read
    work.vector_bytes = moved + work.reread
    work.transposed = moved / 2 * ("transposed" in launch.access)
    work.scalars = work.scattered = elements * ("strided" in launch.access)
    work.atomics = elements * (ATOMICS in launch.traits)
    # An instruction of a function costs more than `arithmetic` counts for it.
    work.ops = {"add": 2.0 * elements * (launch.arithmetic or len(launch.ops))}
    work.ops |= {"reduction": elements} if reduces else {}
    work.ops |= {"to_float64": elements} if "fp64" in (launch.dtypes or ()) else {}
    return microseconds(work, machine.device)
