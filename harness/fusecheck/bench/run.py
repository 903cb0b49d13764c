"""Running a benchmark's cases in worker processes on one leased GPU."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..job import Job
from ..ranks.leases import GpuPool
from ..scheduler.registry import FIXES, choose
from ..targets.gpus import find_gpus
from .results import Report, Row


@dataclass(frozen=True)
class Trial:
    """One workload at one size."""

    workload: str
    params: Mapping[str, Any] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    also: Mapping[str, Any] = field(default_factory=dict)
    """Inductor options. Stock with each is a further contender."""
    phases: Sequence[str] = ("forward", "backward")
    without: Sequence[str] = ()
    """Fixes or purposes. The fixed scheduler without each is a further contender."""

    def entries(self) -> dict[str, tuple[Job, list[str]]]:
        """For each contender that Inductor compiles, its job and its fixes."""

        def job(config: Mapping[str, Any]) -> Job:
            return Job.of(self.workload, self.params, {**self.config, **config}, 1, "stock")

        def fixes(left_out: Sequence[str]) -> list[str]:
            try:
                return [fix.name for fix in FIXES if fix not in choose(left_out)]
            except ValueError as error:
                raise UsageError(str(error)) from None

        return {
            **{f"{name}={value}": (job({name: value}), []) for name, value in self.also.items()},
            "stock": (job({}), []),
            **{f"without {name}": (job({}), fixes([name])) for name in self.without},
            "fixed": (job({}), fixes([])),
        }

    def row(self, phase: str) -> Row:
        return Row(self.workload.rpartition(":")[2], dict(self.params), phase)


def run(
    trials: Sequence[Trial],
    repeats: int = 100,
    workers: int = 1,
    on_trial: Callable[[Trial, list[Row]], None] = lambda trial, rows: None,
) -> Report:
    """Several `workers` compile side by side, and take turns to time."""
    for trial in trials:
        trial.entries()  # Wrong usage shows before the wait for a GPU.
    found = find_gpus()
    if not found.gpus:
        raise UsageError(f"a benchmark needs a GPU: {found.problem}")
    lease = GpuPool([gpu.uuid for gpu in found.gpus]).acquire(1)
    try:
        with tempfile.TemporaryDirectory(prefix="fusecheck-bench-") as turns:
            rows, torch = _run(trials, repeats, workers, (lease.devices[0], turns), on_trial)
    finally:
        lease.release()
    name = next(gpu.name for gpu in found.gpus if gpu.uuid == lease.devices[0])
    return Report(name, torch, repeats, rows)


def _run(
    trials: Sequence[Trial],
    repeats: int,
    workers: int,
    setup: tuple[str, str],
    on_trial: Callable[[Trial, list[Row]], None],
) -> tuple[list[Row], str]:
    rows: dict[int, list[Row]] = {}
    torch, context = "", multiprocessing.get_context("spawn")
    gpu, turns = setup
    with ProcessPoolExecutor(min(workers, len(trials)), context, _start, (gpu, workers)) as pool:
        try:
            places = {pool.submit(_measure, x, repeats, turns): at for at, x in enumerate(trials)}
            for future in as_completed(places):
                at, trial = places[future], trials[places[future]]
                try:
                    rows[at], torch = future.result()
                except BrokenProcessPool:
                    rows[at] = [trial.row(trial.phases[0])]
                    rows[at][0].problems["fixed"] = "a worker process crashed"
                on_trial(trial, rows[at])
        finally:
            pool.shutdown(cancel_futures=True)
    return [row for at in sorted(rows) for row in rows[at]], torch


def _start(gpu: str, workers: int) -> None:
    os.dup2(2, 1)  # What a workload prints must not end up in the table or the JSON.
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    if workers > 1:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def _measure(trial: Trial, repeats: int, turns: str) -> tuple[list[Row], str]:
    import torch

    from ..targets.timing.contest import contest

    return contest(trial, repeats, Path(turns)), str(torch.__version__)
