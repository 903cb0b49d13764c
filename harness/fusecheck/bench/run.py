"""Running a benchmark's cases in worker processes on one leased GPU."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from ..common.errors import UsageError
from ..ranks.leases import GpuPool
from ..targets.gpus import find_gpus
from .results import Report, Row
from .trial import Trial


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
        with tempfile.TemporaryDirectory(prefix="fusecheck-bench-") as gpu_lock:
            rows, torch = _run(trials, repeats, workers, (lease.devices[0], gpu_lock), on_trial)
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
    gpu, gpu_lock = setup
    with ProcessPoolExecutor(min(workers, len(trials)), context, _start, (gpu, workers)) as pool:
        try:
            places = {
                pool.submit(_measure, x, repeats, gpu_lock): at for at, x in enumerate(trials)
            }
            for future in as_completed(places):
                at, trial = places[future], trials[places[future]]
                try:
                    rows[at], torch = future.result()
                except BrokenProcessPool:
                    rows[at] = [trial.failure("a worker process crashed")]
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


def _measure(trial: Trial, repeats: int, gpu_lock: str) -> tuple[list[Row], str]:
    import torch

    from .measure import measure

    return measure(trial, repeats, Path(gpu_lock)), str(torch.__version__)
