"""Running jobs in the process that torchrun started, and getting it back after a fault.

There is no outer process to kill and restart this one. So a watchdog thread interrupts the job when
a peer fails or time is up, and the process group is then built anew.
"""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..common.errors import FusecheckError
from ..ranks import faults
from ..ranks.snapshot import take_snapshot
from ..ranks.status import Snapshot, Status
from ..targets.execution.executor import Executor
from ..targets.outcome import Done, Raised
from ..targets.real import RealRank
from ..targets.symmetric_memory import ExchangeCounter
from ..workload.job import Job
from .barriers import Barriers
from .store import RankInfo

_GRACE_SECONDS = 1.0
_ANSWER_SECONDS = 3.0
_RECOVERY_SECONDS = 4.0


class _Interrupted(BaseException):
    pass


class InProcessRank:
    def __init__(
        self,
        target: str,
        rank_info: RankInfo,
        barriers: Barriers,
        abort_run: Callable[[FusecheckError], None],
    ) -> None:
        self._real = RealRank(target, rank_info.rank, rank_info.local_rank, rank_info.local_size)
        self._executor = Executor(self._real)
        self._barriers, self._abort_run = barriers, abort_run
        self._size: int | None = None
        self._sockets: set[str] = set()
        self._stuck: Snapshot | None = None
        self._counter: ExchangeCounter | None = None
        signal.signal(signal.SIGUSR2, self._interrupt)

    def run(self, job: Job, seconds: float) -> Status | None:
        """All ranks call this; those beyond the job's world size only keep in step."""
        key = self._barriers.key
        if self._barriers.rank >= job.world_size:
            return None
        self._stuck, finished = None, threading.Event()
        watchdog = threading.Thread(target=self._watch, args=(job, seconds, key, finished))
        watchdog.start()
        try:
            state = self._executor.run(job)
            if self._stuck is None and isinstance(state, Raised):
                self._barriers.post(f"{key}/failed", Status(state))
        finally:
            finished.set()
            watchdog.join()
        if self._stuck is None and isinstance(state, Done):
            self._real.clean_up()
        return Status(self._stuck or state)

    def is_healthy(self) -> bool:
        return self._real.is_healthy()

    def reset(self) -> None:
        """Drop the process group, which may hold half of a collective."""
        self._break_connections()
        self._real.leave()
        self._size = None

    def close(self) -> None:
        self._real.leave()

    def prepare(self, size: int, seconds: float) -> None:
        """Form the group of the first `size` ranks, unless the last job had it."""
        if size != self._size:
            self._real.leave()
            self._align_symmetric_memory(seconds)
            barriers, before = self._barriers, _open_sockets()
            self._real.join_first(barriers.store, barriers.key, barriers.rank, size)
            self._size, self._sockets = size, _open_sockets().keys() - before.keys()

    def _align_symmetric_memory(self, seconds: float) -> None:
        if self._real.device.type != "cuda":
            return
        if self._counter is None:  # No job has run yet.
            self._counter = ExchangeCounter(self._real.device)
            return
        mine = self._counter.step()
        counts = self._barriers.within_phase(mine, seconds).values()
        if mine is not None and None not in counts:
            self._counter.advance_past(max(counts), mine)

    def _watch(self, job: Job, seconds: float, key: str, finished: threading.Event) -> None:
        barriers, ranks = self._barriers, range(job.world_size)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if finished.wait(0.1):
                return
            if barriers.posted(f"{key}/failed", ranks):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        self._stuck = take_snapshot(self._executor)
        barriers.post(f"{key}/stuck", Status(self._stuck))
        # Aborting the group unblocks the peers, so first let them take their own snapshots.
        deadline = time.monotonic() + _ANSWER_SECONDS
        while len(statuses := self._known(key, ranks)) < len(ranks) and time.monotonic() < deadline:
            time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
        threading.Thread(target=self._break_connections, daemon=True).start()
        if not finished.wait(_RECOVERY_SECONDS):
            statuses = {rank: statuses.get(rank, Status(Snapshot())) for rank in ranks}
            self._abort_run(faults.failure(statuses) or faults.hang(statuses, seconds))

    def _known(self, key: str, ranks: range) -> dict[int, Status]:
        barriers, keys = self._barriers, (f"{key}/stuck", f"{key}/failed")
        return {
            r: s for key in keys for r, s in barriers.read(key, barriers.posted(key, ranks)).items()
        }

    def _interrupt(self, *_: Any) -> None:
        if self._executor.busy:
            raise _Interrupted

    def _break_connections(self) -> None:
        """gloo has no abort, but it gives up on a closed connection."""
        if self._real.device.type != "cpu":
            self._real.abort()
            return
        for name, descriptor in _open_sockets().items():
            if name in self._sockets:
                with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as link:
                    link.getpeername()  # Leave listeners to gloo.
                    link.shutdown(socket.SHUT_RDWR)


def _open_sockets() -> dict[str, int]:
    sockets = {}
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if (name := os.readlink(path)).startswith("socket:"):
                sockets[name] = int(path.name)
    return sockets
