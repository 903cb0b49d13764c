"""A rank's inner process, which imports torch and runs one job after another."""

import faulthandler
import os
import signal
import threading
import time
import warnings
from multiprocessing.connection import Connection
from typing import IO, TYPE_CHECKING

from ..targets import DESCRIBED
from .gc_tuning import GcTuner

if TYPE_CHECKING:
    from ..targets.execution.executor import Executor


def serve(
    target: str, folder: str, jobs: Connection, inspections: Connection, stacks: IO[bytes]
) -> None:
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, stacks, all_threads=False)
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch")
    tuner = GcTuner()
    from ..targets.execution.failures import describe_failure

    try:
        executor = _start(target, folder)
    except Exception as error:
        jobs.send(describe_failure(error, time.time()))
        signal.pause()
    threading.Thread(target=_serve_snapshots, args=(inspections, executor), daemon=True).start()
    jobs.send(None)
    while True:
        jobs.send(executor.run(jobs.recv()))
        with tuner.after_job():
            executor.target.clean_up()


def _start(target: str, folder: str) -> "Executor":
    import torch.distributed as dist

    from ..targets.execution.executor import Executor

    if target in DESCRIBED:
        from ..targets.described.target import DescribedGpu

        return Executor(DescribedGpu())
    from ..targets.real import RealRank

    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    real = RealRank(target, rank, local_rank=rank, local_size=world_size)
    real.join(dist.FileStore(f"{folder}/store", -1), rank, world_size)
    return Executor(real)


def _serve_snapshots(inspections: Connection, executor: "Executor") -> None:
    from .snapshot import take_snapshot

    while True:
        inspections.recv()
        inspections.send(take_snapshot(executor))
