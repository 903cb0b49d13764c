"""The time of each kernel in a CUDA graph's replay."""

import statistics
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..plan import Launch
from .cuda_graphs import FLUSH_BYTES, Replays
from .results import KernelTime

_REPEATS = 5
_MARK = "spin_kernel"


def new_profiler() -> Any:
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])


def profile_replays(contenders: Mapping[str, Replays], phase: str) -> dict[str, list[KernelTime]]:
    """Each kernel's median. A contender of which the profiler lost kernels gets none."""
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    with new_profiler() as profiler:
        for _ in range(_REPEATS):
            for graphs in contenders.values():
                if phase == "backward":
                    graphs["forward"].replay()
                flush.zero_()
                torch.cuda._sleep(1)
                graphs[phase].replay()
                torch.cuda._sleep(1)
        torch.cuda.synchronize()
    events = (
        x for x in profiler.profiler.kineto_results.events() if x.device_type().name == "CUDA"
    )
    stretches: list[list[Any]] = [[]]
    for event in sorted(events, key=lambda event: event.start_ns()):
        if _MARK in event.name():
            stretches.append([])
        else:
            stretches[-1].append(event)
    replays = stretches[1::2]
    if len(replays) != _REPEATS * len(contenders):
        return {}
    return {name: _medians(replays[at :: len(contenders)]) for at, name in enumerate(contenders)}


def _medians(replays: Sequence[Sequence[Any]]) -> list[KernelTime]:
    if len(set(map(len, replays))) > 1:
        return []
    return [
        KernelTime(runs[0].name()[:120], statistics.median(x.duration_ns() for x in runs) / 1000)
        for runs in zip(*replays, strict=True)
    ]


def attach_launches(profile: Sequence[KernelTime], launches: Sequence[Launch]) -> None:
    """Launches that share a kernel's name take its runs in turn."""
    named: dict[str, list[Launch]] = {}
    for launch in launches:
        named.setdefault(launch.name[:120], []).append(launch)
    for kernel in profile:
        if alike := named.get(kernel.name):
            alike.append(launch := alike.pop(0))
            kernel.launch, kernel.estimate, kernel.work = (
                str(launch),
                launch.microseconds,
                launch.work,
            )
