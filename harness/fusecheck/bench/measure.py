"""One workload at one size: compile, check and record each contender, then time them together."""

import atexit
import functools
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._inductor import utils
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._pytree import tree_leaves

from ..common.errors import UsageError
from ..common.files import locked
from ..common.patches import Patches
from ..plan import Graph
from ..scheduler import fixed_scheduler
from ..targets.execution import executor as execution
from ..targets.execution.passes import running_passes
from ..targets.outcome import Done, Raised
from ..targets.peers import Peers
from ..targets.real import RealRank
from ..workload import Case, Env
from ..workload.job import Job
from . import liger
from .cuda_graphs import (
    Replays,
    least_milliseconds,
    peak_of_step,
    record,
    record_copies,
    time_replays,
)
from .profiles import attach_launches, new_profiler, profile_replays
from .results import Row
from .trial import Trial


@dataclass
class _Contenders:
    replays: dict[str, Replays] = field(default_factory=dict)
    compiled: dict[str, Done] = field(default_factory=dict)
    peaks: dict[str, int] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    boundary: Counter[str] = field(default_factory=Counter)
    """For each phase, the bytes that go into and come out of the compiled graphs."""
    kept: list[Any] = field(default_factory=list)

    def enter(self, name: str, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        try:
            self.replays[name] = record(fn, args, self.kept)
            self.peaks[name] = peak_of_step(fn, args)
        except RuntimeError as error:
            reason = str(error).strip().partition("\n")[0]
            self.problems[name] = f"it cannot run in a CUDA graph: {reason}"


class _Rank(RealRank):
    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Skip the usual filling of new buffers, which would be timed too."""
        yield


class _RecordingExecutor(execution.Executor):
    """Runs a job as a test would, and records it if its results are right."""

    contenders: _Contenders
    name: str
    timing_only = False

    def _peers_to_compare_with(self, job: Job) -> Peers | None:
        return None if self.timing_only else super()._peers_to_compare_with(job)

    def _compile_and_check(self, job: Job, env: Env, case: Case, sizes: dict[str, int]) -> Done:
        contenders = self.contenders
        done = super()._compile_and_check(job, env, case, sizes)
        if done.mismatches:
            contenders.problems[self.name] = f"its results differ from eager: {done.mismatches[0]}"
            return done
        if not self.timing_only and "eager" not in {**contenders.replays, **contenders.problems}:
            with torch.compiler.set_stance("force_eager"):
                contenders.enter("eager", case.fn, case.args)
                if liger_call := liger.same_op(case):
                    contenders.enter("liger", *liger_call)
        contenders.compiled[self.name] = done
        with Patches() as patches, running_passes(case):
            contenders.boundary.clear()
            patches.wrap(CompiledFxGraph, "__call__", self._call)
            contenders.enter(self.name, torch.compile(case.fn, **case.compile), case.args)
        return done

    def _call(self, stock: Callable[..., Any], graph: Any, inputs: list[Any]) -> Any:
        # If the graph were freed, its kernels might be unloaded.
        self.contenders.kept.append(graph)
        given = _sizes(inputs)
        overwritten = sum(_sizes([inputs[at] for at in graph.mutated_input_idxs]).values())
        outputs = stock(graph, inputs)
        if torch.cuda.is_current_stream_capturing():
            is_backward = bool(graph.fx_kwargs.get("is_backward"))
            made = _sizes(outputs)
            if not is_backward:  # A forward hands inputs on to the backward without touching them.
                made = {address: size for address, size in made.items() if address not in given}
            moved = sum(given.values()) + sum(made.values()) + overwritten
            self.contenders.boundary["backward" if is_backward else "forward"] += moved
        return outputs


def _sizes(values: Any) -> dict[int, int]:
    tensors = (x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.is_cuda)
    return {x.data_ptr(): min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors}


@functools.cache
def _executor() -> _RecordingExecutor:
    rank = _Rank("cuda", 0, 0, 1)
    rank.join(dist.HashStore(), 0, 1)
    atexit.register(rank.leave)
    torch.cuda.set_stream(torch.cuda.Stream())
    # The first compilation pays for imports, which would count against whoever comes first.
    weight = torch.ones(8, 8, device="cuda", requires_grad=True)
    torch.compile(lambda x: x.softmax(1) * x)(weight).sum().backward()
    # The profiler's first start takes seconds, which others should not wait for.
    with new_profiler():
        pass
    return _RecordingExecutor(rank)


def measure(trial: Trial, repeats: int, gpu_lock: Path) -> list[Row]:
    """`gpu_lock` is a folder that is locked by whichever process keeps the GPU busy."""
    executor = _executor()
    try:
        return _measure(executor, trial, repeats, gpu_lock)
    except torch.OutOfMemoryError:
        return [trial.failure("the GPU's memory ran out: try fewer jobs or smaller sizes")]
    finally:
        executor.contenders = _Contenders()
        executor.target.clean_up()


def _measure(executor: _RecordingExecutor, trial: Trial, repeats: int, gpu_lock: Path) -> list[Row]:
    has_lock = False

    def with_gpu_lock(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The comparison with eager may compile and autotune, while it holds the lock."""
        nonlocal has_lock
        had_lock, has_lock = has_lock, True
        try:
            with nullcontext() if had_lock else locked(gpu_lock):
                return stock(*args, **kwargs)
        finally:
            has_lock = had_lock

    def time_choice(stock: Any, _: Any, launch: Callable[[], Any], **options: Any) -> float:
        """On a busy CPU, Inductor's timer sees the launches, and picks configs 3 times too slow."""
        return float(with_gpu_lock(least_milliseconds, launch))

    def autotune(stock: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
        """A kernel that several contenders share is autotuned once, so that all get one config."""
        configs = [str(launcher.config) for launcher in kernel.launchers]
        key = (kernel.fn.src.partition("(")[2], str(kernel.size_hints), *configs)
        if key not in tuned:
            times = stock(kernel, *args, **kwargs)
            tuned[key] = [times[launcher] for launcher in kernel.launchers]
        return dict(zip(kernel.launchers, tuned[key], strict=True))

    tuned: dict[tuple[str, ...], list[float]] = {}
    seconds: dict[str, float] = {}
    executor.contenders = found = _Contenders()
    executor.timing_only = trial.timing_only
    cold = trial.empty_caches or not trial.timing_only
    caches = _empty_caches if cold else nullcontext
    for executor.name, (job, fixes) in trial.entries().items():
        with Patches() as patches, caches(), fixed_scheduler(fixes):
            patches.wrap(CachingAutotuner, "benchmark_all_configs", autotune)
            patches.wrap(type(benchmarker), "benchmark_gpu", time_choice)
            patches.wrap(execution, "verify", with_gpu_lock)
            answer = executor.run(job)
        if isinstance(answer, Raised):
            if answer.wrong_usage:
                raise UsageError(answer.summary)
            found.problems[executor.name] = answer.summary.strip().partition("\n")[0]
        elif cold:
            seconds[executor.name] = round(answer.compile_seconds, 2)
    phases = [x for x in trial.phases if any(x in graphs for graphs in found.replays.values())]
    if found.replays and not phases:
        raise UsageError(f"{trial.workload} has no backward: none of its outputs requires grad")
    with locked(gpu_lock):
        return [_row(trial.row(x), found, repeats, seconds) for x in phases or trial.phases[:1]]


def _digest(sources: Iterable[str]) -> str:
    return hashlib.sha256(re.sub(r"#.*", "", "\n".join(sources)).encode()).hexdigest()[:12]


def _empty_caches() -> Any:
    return (getattr(utils, "fresh_cache", None) or utils.fresh_inductor_cache)()


def _row(row: Row, found: _Contenders, repeats: int, seconds: dict[str, float]) -> Row:
    def graphs(name: str) -> list[Graph]:
        is_backward = row.phase == "backward"
        first = (x for x in found.compiled[name].plan.graphs if not x.recompiled)
        return [x for x in first if (x.phase == "backward") == is_backward]

    row.problems = found.problems
    contenders = {name: x for name, x in found.replays.items() if row.phase in x}
    compiled = [name for name in contenders if name in found.compiled]
    copies = []
    if compiled and "eager" in {*contenders, *found.problems}:
        # A graph may touch only a slice of an input, and then its launches tell better.
        launched = (
            sum(x.bytes for graph in graphs(name) for x in graph.launches) for name in compiled
        )
        row.bytes = min(found.boundary[row.phase], *launched)
        copies = record_copies(row.bytes, found.kept)
    timed = {**contenders, **{f"copy {i}": {row.phase: x} for i, x in enumerate(copies)}}
    row.timings = time_replays(timed, row.phase, repeats)
    if copies:
        times = [row.timings.pop(name) for name in timed if name not in contenders]
        row.timings["copy"] = min(times, key=lambda timing: timing.median)
    for name in contenders:
        row.timings[name].step_peak_bytes = found.peaks.get(name)
    profiles = profile_replays({name: contenders[name] for name in compiled}, row.phase)
    for name in compiled:
        row.timings[name].profile = profiles.get(name, [])
        attach_launches(row.timings[name].profile, [x for g in graphs(name) for x in g.launches])
        row.timings[name].kernels = sum(len(graph.kernels) for graph in graphs(name))
        row.timings[name].peak_bytes = max((x.peak_bytes or 0 for x in graphs(name)), default=None)
        row.timings[name].compile_seconds = seconds.get(name)
        row.timings[name].code = _digest(launch.code for x in graphs(name) for launch in x.launches)
    return row
