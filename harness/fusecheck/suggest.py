"""Finding, by recompiling, the settings that remove a missed fusion."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .common.errors import FusecheckError
from .common.text import count, duration, megabytes
from .plan import Missed, Plan
from .plan.verdict import judge

_INDEXING = ("loop_order", "reshape", "broadcast", "reduction_shape", "strides", "tiling")
# Inductor's options, and the categories of miss that they may help with.
_OPTIONS: tuple[tuple[dict[str, Any], tuple[str, ...]], ...] = (
    ({"loop_ordering_after_fusion": True}, _INDEXING),
    ({"loop_index_inversion_in_fusion": True}, _INDEXING),
    ({"split_reductions": False}, ("split_reduction", "loop_order", "reduction_shape")),
    ({"triton.mix_order_reduction": True}, ("loop_order",)),
    ({"triton.mix_order_reduction_non_strict_mode": True}, ("loop_order",)),
    ({"triton.nested_reduction": True}, ("reduction_shape", "reshape")),
    ({"triton.tiling_prevents_pointwise_fusion": False}, ("tiling",)),
    ({"triton.tiling_prevents_reduction_fusion": False}, ("tiling",)),
    ({"expand_dimension_for_pointwise_nodes": True}, ("different_numel", "broadcast")),
    ({"aggressive_fusion": True}, ("offset", "strides", "rand_seed", "flip", "limit")),
    ({"max_fusion_size": 1024}, ("limit",)),
    ({"score_fusion_memory_threshold": 1}, ("limit",)),
    ({"max_fusion_unique_io_buffers": None}, ("limit",)),
    ({"max_fusion_buffer_group_pairwise_attempts": 1024}, ("limit",)),
)


@dataclass(frozen=True)
class Suggestion:
    flags: str
    removes: dict[str, int]
    """How many misses of each category go away."""
    kernels: int
    saved_bytes: int
    saved_microseconds: float | None = None
    """Of the whole step, for one of an engine's own switches."""

    def __str__(self) -> str:
        if self.saved_microseconds:
            return f"{self.flags} saves about {duration(self.saved_microseconds)} a step"
        gone = ", ".join(f"{times} {category}" for category, times in self.removes.items())
        left, saved = count(self.kernels, "kernel"), megabytes(self.saved_bytes)
        return f"{self.flags} removes {gone}: {left}, {saved} less traffic"


def suggestions(
    plan: Plan, recompile: Callable[[str, str, dict[str, Any]], Plan]
) -> list[Suggestion]:
    """`recompile` takes a label, a scheduler and further options."""
    found, before = [], _places(plan)
    for flags, scheduler, options in _trials(plan):
        try:
            trial = recompile(flags, scheduler, options)
        except FusecheckError:  # This torch lacks the option, or it breaks the workload.
            continue
        saved = _traffic(plan) - _traffic(trial)
        removed: Counter[str] = Counter()
        for (category, *_), times in (before - _places(trial)).items():
            removed[str(category)] += times
        # A miss that has only changed its name leaves as many launches as before.
        if (
            removed
            and len(trial.launches) <= len(plan.launches)
            and saved >= 0
            and trial.kernel_count < plan.kernel_count
        ):
            found.append(Suggestion(flags, dict(removed), trial.kernel_count, saved))
    return sorted(found, key=lambda suggestion: (-suggestion.saved_bytes, suggestion.kernels))


def faster_switches(
    plan: Plan, trials: Iterable[tuple[str, Callable[[], Plan]]]
) -> list[Suggestion]:
    """Those of an engine's switches that the verdict calls an improvement of the step's time."""
    found = []
    for words, recompile in trials:
        try:
            trial = recompile()
        except FusecheckError:  # This release lacks the switch, or it does not suit the model.
            continue
        if judge(plan.ranks, trial.ranks, (plan.pricer, trial.pricer), plan.world_size).sign == -1:
            saved = (plan.step.microseconds or 0) - (trial.step.microseconds or 0)
            moved = _traffic(plan) - _traffic(trial)
            found += [Suggestion(words, {}, trial.kernel_count, moved, saved)] * (saved > 0)
    return sorted(found, key=lambda suggestion: -(suggestion.saved_microseconds or 0))


def as_text(found: list[Suggestion]) -> str:
    lines = [f"  {x}" for x in found] or ["  none of the likely settings removes a miss"]
    return "\n".join(["suggestions (fewer kernels can be slower, so time them):", *lines])


def _trials(plan: Plan) -> Iterator[tuple[str, str, dict[str, Any]]]:
    categories = {miss.category for miss in plan.missed if miss.fixable}
    if categories and plan.scheduler == "stock":
        yield "--scheduler fixed", "fixed", {}
    for options, helps in _OPTIONS:
        if categories.intersection(helps):
            flags = " ".join(f"--config {name}={value!r}" for name, value in options.items())
            yield flags, plan.scheduler, options


def _places(plan: Plan) -> Counter[tuple[Hashable, ...]]:
    def place(miss: Missed) -> tuple[Hashable, ...]:
        return miss.category, miss.shared, miss.buffer

    return Counter(place(miss) for miss in plan.missed if miss.fixable)


def _traffic(plan: Plan) -> int:
    return sum(launch.bytes for launch in plan.launches)
