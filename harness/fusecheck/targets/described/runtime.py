"""The rest of `torch.cuda` on a described GPU: streams, events, graphs and memory statistics."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from ...capture.memory.ledger import DRIVER_BYTES, Ledger
from ...capture.step import ops
from ...common.patches import Patches, returns
from . import values

_IDLE = (
    *("reset_peak_memory_stats", "reset_accumulated_memory_stats", "reset_max_memory_allocated"),
    *("set_per_process_memory_fraction", "ipc_collect", "set_sync_debug_mode"),
)
_OF_ANY_ACCELERATOR = {
    **{name: name for name in ("memory_stats", "empty_cache", "reset_peak_memory_stats")},
    "mem_get_info": "get_memory_info",
}
_RUNTIME_CALLS = "cudaProfilerStart", "cudaProfilerStop", "cudaHostRegister", "cudaHostUnregister"


class NoOp:
    """Stands in for an object whose every method only tells the GPU to do something."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)
        return returns(None)


class Event(torch.Event):
    def __new__(cls, *args: Any, **kwargs: Any) -> "Event":
        return super().__new__(cls, "cuda")

    __init__ = record = wait = synchronize = returns(None)
    query, elapsed_time = returns(True), returns(1.0)


class Stream(torch.Stream):
    """A stand-in stream.

    It waits through events as torch's does, since waits are recorded there.
    """

    def __new__(cls, *args: Any, stream_id: int | None = None, **kwargs: Any) -> "Stream":
        number = torch.Stream("cuda").stream_id if stream_id is None else stream_id
        index = torch.cuda.current_device()
        return super().__new__(cls, stream_id=number, device_index=index, device_type=1)

    __init__ = synchronize = returns(None)
    query, cuda_stream, priority = returns(True), 0, 0
    priority_range = staticmethod(returns((0, -3)))

    def record_event(self, event: Any = None) -> Any:
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        self.wait_event(stream.record_event())


class CudaGraph(NoOp):
    capture_begin = capture_end = replay = returns(None)


def _capturing(graph: CudaGraph, *args: Any, **kwargs: Any) -> AbstractContextManager[object]:
    graph.capture_begin()
    (stack := ExitStack()).callback(graph.capture_end)
    return stack


def _on_stream(stream: Any) -> AbstractContextManager[object]:
    """Compiled code stays on the stream that calls it."""
    return nullcontext() if torch.compiler.is_compiling() else torch.cuda.StreamContext(stream)


def _current_stream(device: Any = None) -> Stream:
    """Dynamo builds a stream that it has traced again, and then takes no number for it."""
    if torch.compiler.is_compiling():
        return Stream()
    return Stream(stream_id=torch._C._cuda_getCurrentStream(0)[0])


def _default_stream(device: Any = None) -> Stream:
    return Stream() if torch.compiler.is_compiling() else Stream(stream_id=0)


def _pinned(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Mark a tensor as pinned without a copy, which for a large invented one would take memory."""
    if not torch.compiler.is_compiling() and ops.is_dense(tensor):
        setattr(tensor.untyped_storage(), ops.PINNED, True)
    return tensor


def fake_cuda_runtime(patches: Patches) -> None:
    memory = torch.cuda.get_device_properties(0).total_memory
    pools = itertools.count(1)
    answers = {
        "Stream": Stream,
        "Event": Event,
        "CUDAGraph": CudaGraph,
        "current_stream": _current_stream,
        "default_stream": _default_stream,
        "stream": _on_stream,
        "graph": _capturing,
        "graph_pool_handle": lambda: (0, next(pools)),
        "empty_cache": lambda: torch._C._cuda_emptyCache(),
        "is_initialized": returns(True),
        "memory_stats": lambda device=None: defaultdict(int),
        "memory_summary": returns(""),
        "can_device_access_peer": returns(True),
        "cudart": returns(SimpleNamespace(**dict.fromkeys(_RUNTIME_CALLS, returns(0)))),
        "mem_get_info": returns((memory, memory)),
        **dict.fromkeys(_IDLE, returns(None)),
    }
    _answer(patches, answers)
    # These would start the driver.
    patches.replace(torch._C, "_accelerator_getDeviceIndex", torch._C._cuda_getDevice)
    patches.replace(torch._C, "_accelerator_setDeviceIndex", torch._C._cuda_setDevice)
    patches.replace(torch._C, "_accelerator_synchronizeDevice", returns(None))
    patches.replace(torch.Tensor, "pin_memory", _pinned)
    for kernel in (JITFunction, Autotuner):
        patches.replace(kernel, "run", _skip_launch)


def answer_from_ledger(patches: Patches, ledger: Ledger) -> None:
    """The memory statistics of a program, whose tensors are all followed."""
    total = torch.cuda.get_device_properties(0).total_memory

    def now() -> tuple[int, int]:
        ledger.settle()
        return (x.allocated, x.reserved) if (x := ledger.allocator) else (0, 0)

    def statistics(device: Any = None) -> dict[str, int]:
        allocated, reserved = zip(now(), (ledger.peak_allocated, ledger.peak_reserved), strict=True)
        found = defaultdict[str, int](int)
        for name in ("allocated", "active", "requested", "reserved"):
            current, peak = reserved if name == "reserved" else allocated
            found |= {f"{name}_bytes.all.current": current, f"{name}_bytes.all.peak": peak}
        return found

    def reset(device: Any = None) -> None:
        ledger.peak_allocated, ledger.peak_reserved = now()

    def free_and_total(device: Any = None) -> tuple[int, int]:
        return max(0, total - DRIVER_BYTES - now()[1]), total

    resets = dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated"), reset)
    _answer(patches, {"memory_stats": statistics, "mem_get_info": free_and_total, **resets})


def _answer(patches: Patches, answers: dict[str, Any]) -> None:
    for owner in (torch.cuda, torch.cuda.memory, torch.cuda.streams):
        for name, answer in answers.items():
            if hasattr(owner, name):
                patches.replace(owner, name, answer)
    for name, own in _OF_ANY_ACCELERATOR.items():
        if name in answers and hasattr(torch.accelerator, own):
            patches.replace(torch.accelerator, own, answers[name])
            patches.replace(torch.accelerator.memory, own, answers[name])


def _skip_launch(kernel: Any, *args: Any, **kwargs: Any) -> None:
    values.forget([*args, *kwargs.values()])
