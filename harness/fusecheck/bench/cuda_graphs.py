"""Recording calls as CUDA graphs, and timing their replays."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..targets.checks.calls import autograd_leaves
from .results import Timing

Replays = dict[str, torch.cuda.CUDAGraph]
"""A graph for each phase."""

FLUSH_BYTES = 256 << 20
_WAIT_CYCLES = 1_000_000


def record(fn: Callable[..., Any], args: Sequence[Any], kept: list[Any]) -> Replays:
    """`kept` gets what must live as long as the graphs. The current stream is not the default."""
    stream, graphs = torch.cuda.current_stream(), {"forward": torch.cuda.CUDAGraph()}
    # A wait for the GPU inside a capture would leave the stream unusable.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that this mode may miss some waits.
        torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(2):
            tracked = _tracked(fn(*args))
            gradients = [torch.randn_like(output) for output in tracked]
            _backward(tracked, gradients)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graphs["forward"], stream=stream):
        outputs = fn(*args)
    if tracked := _tracked(outputs):
        graphs["backward"] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs["backward"], graphs["forward"].pool(), stream=stream):
            kept.append(_backward(tracked, gradients))
    kept += [fn, args, outputs, gradients]
    return graphs


def peak_of_step(fn: Callable[..., Any], args: Sequence[Any]) -> int:
    """The most bytes that a forward and its backward hold at once, beside their inputs."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    tracked = _tracked(fn(*args))
    _backward(tracked, [torch.ones_like(output) for output in tracked])
    return torch.cuda.max_memory_allocated() - before


def record_copies(moved_bytes: int, kept: list[Any]) -> list[torch.cuda.CUDAGraph]:
    """Record a copy by the driver and one by a kernel. The driver's can be a quarter slower."""
    source = torch.ones(max(moved_bytes // 8, 1), dtype=torch.int32, device="cuda")
    copies = (torch.empty_like(source).copy_, torch.bitwise_not)
    return [record(copy, [source], kept)["forward"] for copy in copies]


def time_replays(contenders: Mapping[str, Replays], phase: str, repeats: int) -> dict[str, Timing]:
    """Time the contenders in turns from a cold cache, so that a drifting clock slows all alike."""
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    events: dict[str, list[Any]] = {name: [] for name in contenders}
    for _ in range(repeats + 1):
        for name, graphs in contenders.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            if phase == "backward" and "forward" in graphs:
                graphs["forward"].replay()  # The backward may overwrite what the forward saved.
            flush.zero_()
            start.record()
            graphs[phase].replay()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: Timing.of([1000 * start.elapsed_time(end) for start, end in pairs[1:]])
        for name, pairs in events.items()
    }


def least_milliseconds(launch: Callable[[], Any], repeats: int = 5) -> float:
    """The best time from a cold cache.

    The GPU first sleeps, so that the launch is queued in time.
    """
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        torch.cuda._sleep(_WAIT_CYCLES)
        flush.zero_()
        start.record()
        launch()
        end.record()
    torch.cuda.synchronize()
    return float(min(start.elapsed_time(end) for start, end in events))


def _tracked(outputs: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(outputs) if isinstance(x, torch.Tensor) and x.requires_grad]


def _backward(tracked: list[torch.Tensor], gradients: list[torch.Tensor]) -> Any:
    if not tracked:
        return None
    with torch.autograd.set_multithreading_enabled(False):
        leaves = list(autograd_leaves(tracked))
        return torch.autograd.grad(tracked, leaves, gradients, allow_unused=True)
