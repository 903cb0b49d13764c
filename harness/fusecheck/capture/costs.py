"""Estimated times for a graph's launches, and for what its misses cost."""

import dataclasses
from collections.abc import Sequence

import torch

from ..costs.device import Device
from ..costs.model import microseconds
from ..costs.work import Work
from ..plan import Graph, Launch, Missed
from ..scheduler.blocks.node import BlockNode
from ..scheduler.cost import blocks, stock
from .schedule import ScheduledLaunch
from .sizes import Sizes
from .traffic import partial_bytes

_RECOMPUTED = ("broadcast", "different_numel", "repeat")
"""In these categories, a fused producer would be computed for each element of its consumer."""


def add_estimate(launch: Launch, step: ScheduledLaunch, sizes: Sizes) -> None:
    if (work := _work_of(step, sizes)) is not None:
        launch.work = dataclasses.asdict(work)
        if launch.kind != "template":  # A matmul's time stays apart from that of the kernels.
            launch.microseconds = round(microseconds(work, _device(step)), 2)


def _device(step: ScheduledLaunch) -> Device:
    return Device.of(_place(step))


def _place(step: ScheduledLaunch) -> torch.device:
    return (step.finishes or step).fused.get_device()


def _work_of(step: ScheduledLaunch, sizes: Sizes) -> Work | None:
    if isinstance(step.fused, BlockNode):
        return blocks.works_of(step.fused.kernels)[step.finishes is not None]
    if step.finishes is not None:  # The eager sum that ends stock's mix-order reduction.
        partials = partial_bytes(step.finishes.partials[0], sizes)
        columns = sizes.number(step.finishes.fused.group[1][1])
        return Work("columns", partials / 4, columns, read=partials, written=4 * columns)
    is_generated = step.kind in ("pointwise", "reduction", "mix_order", "combo")
    if not is_generated or _place(step).type != "cuda":
        return None
    nodes = [node for node in step.nodes if hasattr(node, "_body")]
    stored = {x for node in nodes for x in node.get_buffer_names()} - step.graph.removed_buffers
    work = stock.work_of(nodes, stored, sizes.number)
    if step.kind == "mix_order":
        stock.as_mix_order(work, sizes.number(step.fused.group[1][0]))
        work.written += sum(partial_bytes(shape, sizes) for shape in step.partials)
    return work


def price_misses(graph: Graph, steps: Sequence[ScheduledLaunch]) -> None:
    """Price each miss as if the costlier ones were repaired, so that the savings add up.

    Launches become one only once, and their kernel takes at least half as long as the slowest.
    """
    for miss in graph.missed:
        _price(miss, graph.launches, steps)
    times = [launch.microseconds or 0 for launch in graph.launches]
    kernels = [_Kernel([at], time, time / 2) for at, time in enumerate(times)]
    priced = (miss for miss in graph.missed if miss.fixable and miss.microseconds)
    for miss in sorted(priced, key=lambda miss: -(miss.microseconds or 0)):
        apart = {kernels[at] for at in miss.launches}
        left, least = sum(x.microseconds for x in apart), max(x.least for x in apart)
        saved = (miss.microseconds or 0) * (len(apart) - 1) / max(1, len(miss.launches) - 1)
        miss.microseconds = round(max(0, min(saved, left - least)), 2)
        joined = _Kernel([at for x in apart for at in x.launches], left - miss.microseconds, least)
        for at in joined.launches:
            kernels[at] = joined


@dataclasses.dataclass(eq=False)
class _Kernel:
    launches: list[int]
    microseconds: float
    least: float


def _price(miss: Missed, launches: Sequence[Launch], steps: Sequence[ScheduledLaunch]) -> None:
    """Estimate what fusing would save, and mark the miss as not fixable if it would be slower."""
    first, second = (launches[access.launch] for access in miss.accesses)
    if not (miss.fixable and first.work and second.work):
        return
    device = _device(steps[miss.accesses[1].launch])
    pairs = len(miss.launches) - 1
    fused = _fused(Work(**first.work), Work(**second.work), miss, miss.bytes / pairs)
    saved = (first.microseconds or 0) + (second.microseconds or 0) - microseconds(fused, device)
    miss.microseconds = round(saved * pairs, 2)
    if saved < 0:
        miss.fixable = False
        miss.reason += "; one kernel would be slower, by the cost model's estimate"


def _fused(first: Work, second: Work, miss: Missed, saved_bytes: float) -> Work:
    """The best case for a fused kernel: the rows of the reduction, without the bytes in between."""
    reductions = [work for work in (first, second) if work.kind != "pointwise"]
    fused = dataclasses.replace(max(reductions or (first, second), key=lambda x: x.elements))
    if miss.category == "split_reduction":
        fused.rows = second.rows
    fused.elements = max(first.elements, second.elements)
    for name in ("reread", "transposed", "scalars", "scattered", "atomics"):
        setattr(fused, name, getattr(first, name) + getattr(second, name))
    moved = first.read + first.written + second.read + second.written
    kept = max(0, 1 - saved_bytes / max(moved, 1))
    for name in ("read", "written", "vector_bytes"):
        setattr(fused, name, kept * (getattr(first, name) + getattr(second, name)))
    is_recomputed = miss.category in _RECOMPUTED and first.kind == "pointwise" and not miss.shared
    repeats = fused.elements / max(first.elements, 1) if is_recomputed else 1
    fused.ops = dict(second.ops)
    for op, count in first.ops.items():
        fused.count(op, count * repeats)
    return fused
