"""The lines that open an explanation: the step's time and memory, and what they consist of."""

import math
from collections.abc import Iterator

from ..common.text import count, duration, megabytes
from ..plan import Plan
from ..plan.price.launches import ATTENTION, EAGER, GENERATED, MATMULS
from ..plan.price.timeline import EXPOSED, IDLE, Timeline

_ALWAYS_SHOWN = MATMULS, ATTENTION, GENERATED, EAGER
_REASONS_SHOWN, _KERNELS_SHOWN = 3, 20


def opening(plan: Plan, timeline: Timeline) -> Iterator[str]:
    whose = f" on rank {timeline.rank}, the slowest" * (len(plan.ranks) > 1)
    time = duration(timeline.microseconds)
    time = f"{time}{whose} (measured)" if plan.is_profiled else f"about {time}{whose} (estimated)"
    peaks = [x.step.memory.peak_bytes for x in plan.ranks if x.step and x.step.memory]
    yield f"the step takes {time}" + (f", and {megabytes(max(peaks))} at its peak" if peaks else "")
    parts = timeline.parts()
    names = dict.fromkeys([*_ALWAYS_SHOWN, *(x for x in parts if x not in (EXPOSED, IDLE))])
    for name in (*names, EXPOSED, IDLE):
        part = parts.get(name, 0)
        yield f"  {name:<27} {duration(part):>10} {share(part, timeline.microseconds):>5}"
    if not plan.is_profiled:
        yield from _remarks(timeline)


def share(part: float, whole: float) -> str:
    fraction = part / whole if whole else 0
    return f"{fraction:.1%}" if 0 < fraction < 0.0995 else f"{fraction:.0%}"


def is_paced_by_host(timeline: Timeline) -> bool:
    return timeline.host_microseconds > 0.95 * timeline.microseconds


def _remarks(timeline: Timeline) -> Iterator[str]:
    if is_paced_by_host(timeline):
        yield "  the host sets the pace, so another processor gives another time"
    guesses = timeline.guesses()
    rough = share(sum(guesses.values()), timeline.busy_microseconds)
    yield f"  {rough} of the launches' time is a rough guess" + ":" * bool(guesses)
    for reason, time in [*guesses.items()][:_REASONS_SHOWN]:
        yield f"    {duration(time)} for {reason}"
    if len(guesses) > _REASONS_SHOWN:
        yield f"    and {len(guesses) - _REASONS_SHOWN} more"


def measured_kernels(timeline: Timeline, everything: bool) -> Iterator[str]:
    """Yield a line for each op of a profile, the costliest first."""
    times: dict[tuple[str, str], list[float]] = {}
    for span in timeline.spans:
        times.setdefault((span.price.part, span.launch.ops[0]), []).append(span.price.microseconds)
    ranked = sorted(times.items(), key=lambda entry: -math.fsum(entry[1]))
    yield f"{count(len(timeline.spans), 'kernel')}, {duration(timeline.busy_microseconds)} in all:"
    for (part, op), found in ranked[: None if everything else _KERNELS_SHOWN]:
        yield f"  {duration(math.fsum(found)):>10} {len(found):>6}x {op} ({part})"
    if not everything and len(ranked) > _KERNELS_SHOWN:
        yield f"  and {len(ranked) - _KERNELS_SHOWN} more (--all shows them)"
