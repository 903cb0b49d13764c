"""The kernels in one trace of `torch.profiler`, each with the ops that launched it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..common.errors import UsageError

SIZE_LIMIT = 2 << 30
_ON_GPU = "kernel", "gpu_memcpy", "gpu_memset"
_CALLS = "cuda_runtime", "cuda_driver"
_STEP = re.compile(r"ProfilerStep[#*]")
_Op = tuple[str, int, float]
"""Its name, a number of its own, and its end."""


@dataclass(slots=True)
class _Arguments:
    correlation: Any = None
    stream: Any = 0
    device: Any = 0


@dataclass(slots=True)
class _Event:
    """Only what is needed, so that a trace of hundreds of MB is quick to read and small."""

    cat: str | None = None
    name: str = ""
    ph: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float | None = None
    dur: float | None = None
    args: _Arguments | None = None


@dataclass
class _File:
    traceEvents: list[_Event]
    distributedInfo: dict[str, Any] = field(default_factory=dict)
    deviceProperties: list[dict[str, Any]] = field(default_factory=list)


@dataclass(slots=True)
class Kernel:
    name: str
    stream: int
    issued: float
    start: float
    end: float
    callers: list[tuple[str, int]]
    """The ops around its launch, each with a number of its own. The outermost is first."""


@dataclass
class Trace:
    kernels: list[Kernel]
    """In the order of their launches."""
    steps: list[float]
    """When each step that the profiler has marked began on the host."""
    rank: int | None
    world_size: int
    gpu: str


def read_trace(path: Path, text: str) -> Trace:
    import msgspec  # A borrowed environment (`--python`) may lack it.

    try:
        file = msgspec.json.decode(text, type=_File, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} is not a trace of torch.profiler: {error}") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"the trace {path} is cut short or damaged: {error}") from None
    events = [x for x in file.traceEvents if x.ph == "X" and x.ts is not None and x.dur is not None]
    on_gpu = [x for x in events if x.cat in _ON_GPU and x.args]
    if not on_gpu:
        raise UsageError(f"{path} has no GPU kernel: profile with ProfilerActivity.CUDA, on a GPU")
    if len(devices := {str(x.args.device) for x in on_gpu if x.args and x.cat == "kernel"}) > 1:
        raise UsageError(f"{path} has kernels of {len(devices)} GPUs: profile one for each process")
    marks = (x for x in events if x.cat in ("user_annotation", "cpu_op") and _STEP.match(x.name))
    rank, ranks = (file.distributedInfo.get(name) for name in ("rank", "world_size"))
    return Trace(
        sorted(_kernels(on_gpu, events), key=lambda x: (x.issued, x.start)),
        sorted(x.ts or 0 for x in marks),
        rank if type(rank) is int else None,
        ranks if type(ranks) is int else 1,
        next((str(x.get("name", "")) for x in file.deviceProperties), ""),
    )


def _kernels(on_gpu: Sequence[_Event], events: Sequence[_Event]) -> Iterator[Kernel]:
    calls, wrappers = _calls(events, {str(x.args.correlation) for x in on_gpu if x.args})
    for x in on_gpu:
        assert x.args and x.ts is not None and x.dur is not None
        issued, ops = calls.get(str(x.args.correlation), (x.ts, []))
        callers = [(name, number) for name, number, _ in ops if number not in wrappers]
        stream = x.args.stream if type(x.args.stream) is int else 0
        yield Kernel(x.name, stream, issued, x.ts, x.ts + max(0, x.dur), callers)


def _calls(
    events: Sequence[_Event], wanted: set[str]
) -> tuple[dict[str, tuple[float, list[_Op]]], set[int]]:
    """For each call of the driver that launched something, when it came and within which ops.

    Also the ops that only prepare their arguments and call themselves again, as under autocast.
    """
    on_host = (x for x in events if x.cat == "cpu_op" or x.cat in _CALLS)
    stacks: dict[tuple[int | str, int | str], list[_Op]] = {}
    calls, wrappers = {}, set()
    for number, x in enumerate(sorted(on_host, key=lambda x: (x.ts, -(x.dur or 0)))):
        stack, start = stacks.setdefault((x.pid, x.tid), []), x.ts or 0
        while stack and stack[-1][2] <= start:
            stack.pop()
        if x.cat == "cpu_op":
            if stack and x.name in (stack[-1][0], "PythonSubclass"):
                wrappers.add(stack[-1][1])
            stack.append((x.name, number, start + (x.dur or 0)))
        elif x.args and (call := str(x.args.correlation)) in wanted:
            calls[call] = start, list(stack)
    return calls, wrappers
