"""Seeing what reaches the GPU without an op: waits, syncs, Triton kernels and CUDA graphs."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ...common.patches import Patches
from ...plan.launch import ATOMICS
from ..unbacked import number_for
from . import ops
from .watch import SKIPPED_BY_DYNAMO, EagerWatch, current_stream

_MARK, _CAPTURED = "fusecheck_mark", "fusecheck_captured"
Seen = Callable[..., None]


def watch_runtime(patches: Patches, watch: EagerWatch) -> None:
    """Patch the runtime's calls. On a described GPU, the stand-ins must be in place already."""
    tape, observe = watch.tape, functools.partial(_observe, patches, watch)

    def stream_of(stream: Any) -> int:
        return current_stream() if stream is None else int(stream.stream_id)

    def record(event: Any, stream: Any = None) -> None:
        setattr(event, _MARK, tape.mark(stream_of(stream)))

    def wait(event: Any, stream: Any = None) -> None:
        tape.wait(stream_of(stream), getattr(event, _MARK, ()))

    def wait_on_host(event: Any) -> None:
        tape.wait("host", getattr(event, _MARK, ()))
        tape.sync("event_synchronize", "host", watch.origin().source)

    def sync(op: str, stream: Any = None) -> None:
        tape.sync(op, stream_of(stream), watch.origin().source)

    def resize(storage: Any, *_: Any) -> None:
        if tape.ledger.buffer_of(storage):
            tape.begin_launch()
            tape.ledger.resize(storage, current_stream())

    def empty_cache() -> None:
        tape.ledger.settle()
        if tape.ledger.allocator:
            tape.ledger.allocator.empty_cache()

    observe(torch.cuda.Event, "record", record)
    observe(torch.cuda.Event, "wait", wait)
    observe(torch.cuda.Event, "synchronize", wait_on_host)
    observe(torch.cuda.Stream, "synchronize", functools.partial(sync, "stream_synchronize"))
    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice"):
        observe(torch._C, name, lambda *_: sync("synchronize"))
    observe(torch._C, "_cuda_emptyCache", empty_cache)
    observe(torch.UntypedStorage, "resize_", resize)
    _watch_cuda_graphs(observe, watch)
    if dist.is_available():
        for kind in (x for x in (dist.Work, *dist.Work.__subclasses__()) if "wait" in vars(x)):
            observe(kind, "wait", lambda work, *_, **__: watch.wait_for(work))
        # DDP does this once, in its second step, so it is set-up.
        observe(dist.Reducer, "_rebuild_buckets", None, watch.setting_up)


def _watch_cuda_graphs(observe: Callable[..., None], watch: EagerWatch) -> None:
    """Watch the program's CUDA graphs. Inductor records its own while the watch is paused."""
    tape = watch.tape

    def begin(graph: Any, *_: Any, **__: Any) -> None:
        tape.capturing = vars(graph)[_CAPTURED] = []

    def end(graph: Any) -> None:
        tape.capturing = None

    def replay(graph: Any) -> None:
        tape.replay(vars(graph).get(_CAPTURED, ()), current_stream())

    for name, seen in {"capture_begin": begin, "capture_end": end, "replay": replay}.items():
        observe(torch.cuda.CUDAGraph, name, seen)


def watch_triton(patches: Patches, watch: EagerWatch) -> None:
    def launched(kernel: Any, *args: Any, warmup: bool = False, **kwargs: Any) -> None:
        if warmup:
            return
        named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        is_autotuned = not hasattr(kernel, "params")
        while not hasattr(kernel, "params"):  # An autotuner or heuristics, around the kernel.
            kernel = kernel.fn
        tensors = [x for x in named.values() if ops.is_dense(x)]
        launch = ops.plain_launch("triton", kernel.__name__, tensors)
        ops.add_operands(launch, tensors, are_listed=True)
        fixed = {x.name for x in kernel.params if x.is_constexpr} | {"num_warps", "num_stages"}
        launch.arguments = {
            name: str(value)
            for name, value in sorted(named.items())
            if name in fixed and isinstance(value, int)
        }
        # The grid of an autotuned kernel follows a timing, so it is left out.
        if not (callable(grid := named.get("grid")) and is_autotuned):
            defaults = {x.name: x.default for x in kernel.params if x.has_default}
            grid = grid(defaults | named) if callable(grid) else grid
            launch.arguments["grid"] = ",".join(str(number_for(size)) for size in grid or ())
        launch.add_trait(ATOMICS, "tl.atomic_" in kernel.src)
        watch.add_launch(launch, tensors)

    for module, name in (("jit", "JITFunction"), ("autotuner", "Autotuner")):
        kind = getattr(sys.modules[f"triton.runtime.{module}"], name)
        _observe(patches, watch, kind, "run", launched)


def _observe(
    patches: Patches,
    watch: EagerWatch,
    owner: Any,
    name: str,
    seen: Seen | None,
    around: Callable[[], Any] | None = None,
) -> None:
    """Call `seen` after each call that the program makes. What the call does itself is not seen."""
    if (stock := getattr(owner, name, None)) is None:  # A build without CUDA lacks some.
        return

    def observed(*args: Any, **kwargs: Any) -> Any:
        if not watch.is_recording:
            return stock(*args, **kwargs)
        with (around or watch.paused)():
            result = stock(*args, **kwargs)
            if seen:
                seen(*args, **kwargs)
        return result

    torch._C._dynamo.eval_frame.set_code_exec_strategy(observed.__code__, SKIPPED_BY_DYNAMO)
    patches.replace(owner, name, functools.wraps(stock)(observed))
