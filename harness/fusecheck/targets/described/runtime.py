"""The rest of `torch.cuda` on a described GPU: streams, events, graphs and memory statistics."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from ...common.patches import Patches, returns
from . import values

_IDLE = (
    *("empty_cache", "reset_peak_memory_stats", "reset_accumulated_memory_stats"),
    *("reset_max_memory_allocated", "set_per_process_memory_fraction", "ipc_collect"),
    *("set_stream", "graph_pool_handle", "set_sync_debug_mode"),
)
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
    def __new__(cls, *args: Any, **kwargs: Any) -> "Stream":
        index = torch.cuda.current_device()
        return super().__new__(cls, stream_id=0, device_index=index, device_type=1)

    __init__ = wait_event = wait_stream = synchronize = returns(None)
    query, cuda_stream, priority = returns(True), 0, 0
    priority_range = staticmethod(returns((0, -3)))

    def record_event(self, event: Any = None) -> Any:
        return event or Event()


def fake_cuda_runtime(patches: Patches) -> None:
    memory = torch.cuda.get_device_properties(0).total_memory
    answers = {
        "Stream": Stream,
        "Event": Event,
        "CUDAGraph": NoOp,
        "current_stream": lambda device=None: Stream(),
        "default_stream": lambda device=None: Stream(),
        "stream": returns(nullcontext()),
        "graph": returns(nullcontext()),
        "is_initialized": returns(True),
        "memory_stats": lambda device=None: defaultdict(int),
        "memory_summary": returns(""),
        "can_device_access_peer": returns(True),
        "cudart": returns(SimpleNamespace(**dict.fromkeys(_RUNTIME_CALLS, returns(0)))),
        "mem_get_info": returns((memory, memory)),
        **dict.fromkeys(_IDLE, returns(None)),
    }
    for owner in (torch.cuda, torch.cuda.memory, torch.cuda.streams):
        for name, answer in answers.items():
            if hasattr(owner, name):
                patches.replace(owner, name, answer)
    for name in ("memory_stats", "empty_cache", "reset_peak_memory_stats"):
        if hasattr(torch.accelerator, name):
            patches.replace(torch.accelerator, name, answers[name])
            patches.replace(torch.accelerator.memory, name, answers[name])
    # These would start the driver.
    patches.replace(torch._C, "_accelerator_getDeviceIndex", torch._C._cuda_getDevice)
    patches.replace(torch._C, "_accelerator_setDeviceIndex", torch._C._cuda_setDevice)
    patches.replace(torch._C, "_accelerator_synchronizeDevice", returns(None))
    patches.replace(torch.Tensor, "pin_memory", lambda tensor, *args, **kwargs: tensor)
    for kernel in (JITFunction, Autotuner):
        patches.replace(kernel, "run", _skip_launch)


def _skip_launch(kernel: Any, *args: Any, **kwargs: Any) -> None:
    values.forget([*args, *kwargs.values()])
