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

from ..errors import FusecheckError
from ..job import Done, Job, Raised
from ..targets.execute import Executor
from ..targets.real import RealRank
from . import blame
from .meetings import Meetings
from .snapshot import take_snapshot
from .status import Snapshot, Status
from .torchrun import Place

_GRACE_SECONDS = 1.0
_ANSWER_SECONDS = 3.0
_RECOVERY_SECONDS = 4.0


class _Interrupted(BaseException):
    pass


class InProcessRank:
    def __init__(
        self,
        target: str,
        place: Place,
        meetings: Meetings,
        give_up: Callable[[FusecheckError], None],
    ) -> None:
        self._real = RealRank(target, place.rank, place.local_rank, place.local_size)
        self._executor = Executor(self._real)
        self._meetings, self._give_up = meetings, give_up
        self._size: int | None = None
        self._sockets: set[str] = set()
        self._stuck: Snapshot | None = None
        signal.signal(signal.SIGUSR2, self._interrupt)

    def run(self, job: Job, seconds: float) -> Status | None:
        """All ranks call this; those beyond the job's world size only keep in step."""
        topic = self._meetings.topic
        if self._meetings.rank >= job.world_size:
            return None
        self._stuck, finished = None, threading.Event()
        watchdog = threading.Thread(target=self._watch, args=(job, seconds, topic, finished))
        watchdog.start()
        try:
            state = self._executor.run(job)
            if self._stuck is None and isinstance(state, Raised):
                self._meetings.post(f"{topic}/failed", Status(state))
        finally:
            finished.set()
            watchdog.join()
        if self._stuck is None and isinstance(state, Done):
            self._real.tidy()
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

    def prepare(self, size: int) -> None:
        """Form the group of the first `size` ranks, unless the last job had it."""
        if size != self._size:
            self._real.leave()
            meetings, before = self._meetings, _open_sockets()
            self._real.join_first(meetings.store, meetings.topic, meetings.rank, size)
            self._size, self._sockets = size, _open_sockets().keys() - before.keys()

    def _watch(self, job: Job, seconds: float, topic: str, finished: threading.Event) -> None:
        meetings, deadline, ranks = (
            self._meetings,
            time.monotonic() + seconds,
            range(job.world_size),
        )
        while time.monotonic() < deadline:
            if finished.wait(0.1):
                return
            if meetings.posted(f"{topic}/failed", ranks):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        self._stuck = take_snapshot(self._executor)
        meetings.post(f"{topic}/stuck", Status(self._stuck))
        # Interrupting wakes the peers, so first let them say where they are.
        deadline = time.monotonic() + _ANSWER_SECONDS
        while (
            len(statuses := self._known(topic, ranks)) < len(ranks) and time.monotonic() < deadline
        ):
            time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
        threading.Thread(target=self._break_connections, daemon=True).start()
        if not finished.wait(_RECOVERY_SECONDS):
            statuses = {rank: statuses.get(rank, Status(Snapshot())) for rank in ranks}
            self._give_up(blame.failure(statuses) or blame.hang(statuses, seconds))

    def _known(self, topic: str, ranks: range) -> dict[int, Status]:
        meetings, keys = self._meetings, (f"{topic}/stuck", f"{topic}/failed")
        return {
            r: s for key in keys for r, s in meetings.read(key, meetings.posted(key, ranks)).items()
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
