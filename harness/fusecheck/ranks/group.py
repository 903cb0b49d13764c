"""A set of rank processes that takes one job after another."""

import dataclasses
import os
import pickle
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path

from ..common.errors import FusecheckError, RankError
from ..targets import DESCRIBED
from ..targets.outcome import Done, Raised
from ..workload.job import Job
from . import environment, faults
from .status import Died, Snapshot, Status
from .supervisor import INSPECT

_START_SECONDS = 600
_GRACE_SECONDS = 1.0
"""How long to listen after a failure, in case its real cause is still on the way."""
_INSPECT_SECONDS = 5.0
_EXIT_SECONDS = 10.0
_JOBS_PER_GROUP = 400
"""torch keeps about half a megabyte of every compilation for good, so ranks retire."""


class RankGroup:
    def __init__(self, target: str, size: int, variables: Mapping[str, str] | None = None) -> None:
        self.target, self.size = target, size
        self.closed = False
        self._jobs = 0
        self.is_patched = False
        """Whether an engine has been imported, which changes Inductor for good."""
        self.worked = 0.0
        """The seconds spent on jobs, which leaves out starting."""
        self._variables = {**environment.for_ranks(size), **(variables or {})}
        self._inherited = environment.inherited()
        self._connections: dict[int, Connection] = {}
        self._supervisors: list[int] = []
        self._process: subprocess.Popen[bytes] | None = None
        self._folder: Path | None = None

    def run(self, job: Job, seconds: float) -> list[Done]:
        """Each rank's answer. After a fault the group is closed, since its state is unknown."""
        job = dataclasses.replace(job, environment=environment.changed_since(self._inherited))
        healthy = False
        try:
            self.start()
            started, self._jobs = time.monotonic(), self._jobs + 1
            self._broadcast(pickle.dumps(job))
            statuses = self._collect(seconds, job.rank)
            self.worked += time.monotonic() - started
            states = [status.state for status in statuses.values()]
            excess = faults.excess_output(statuses)
            healthy = (
                len(states) == self.size and all(map(self._leaves_healthy, states)) and not excess
            )
            if error := faults.failure(statuses) or excess:
                raise error
        finally:
            if not healthy:
                self.close()
        for rank, status in sorted(statuses.items()):
            sys.stderr.writelines(f"[rank {rank}] {line}\n" for line in status.output.splitlines())
        return sorted((s for s in states if isinstance(s, Done)), key=lambda done: done.plan.rank)

    def _leaves_healthy(self, state: object) -> bool:
        if isinstance(state, Raised):
            return state.wrong_usage or state.rank_is_usable or self.target in DESCRIBED
        return isinstance(state, Done)

    def is_usable(self) -> bool:
        """False also if a rank died while idle, which is no fault of the next test."""
        fresh = self._jobs < _JOBS_PER_GROUP
        return fresh and not self.closed and not wait(list(self._connections.values()), 0)

    def start(self) -> None:
        if self._process is not None:
            return
        address = f"fusecheck-{uuid.uuid4().hex}"
        self._folder = folder = Path(tempfile.mkdtemp(prefix="fusecheck-ranks-"))
        with socket.socket(socket.AF_UNIX) as listener, open(folder / "log", "w+b") as log:
            listener.bind(f"\0{address}")
            listener.listen(self.size)
            self._process = subprocess.Popen(
                self._command(address, folder),
                env=self._variables,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            if not self._accept_all(listener):
                log.seek(0)
                said = log.read().decode(errors="replace")[-2000:]
                raise FusecheckError(f"the ranks did not start:\n{said}")
        if error := faults.failure(self._collect(_START_SECONDS)):
            raise error

    def _command(self, address: str, folder: Path) -> list[str]:
        supervisor = ["-m", f"{__package__}.supervisor", self.target, address, str(folder)]
        if self.target in DESCRIBED:
            return [sys.executable, *supervisor]
        # A file rendezvous, because torchrun's own store would listen on every interface.
        return [
            *(sys.executable, "-m", f"{__package__}.launcher", f"--nproc-per-node={self.size}"),
            *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-id=fusecheck"),
            *(f"--rdzv-endpoint={folder}/rendezvous", "--local-addr=127.0.0.1"),
            *(f"--log-dir={folder}/torchrun", *supervisor),
        ]

    def _accept_all(self, listener: socket.socket) -> bool:
        deadline = time.monotonic() + _START_SECONDS
        while len(self._connections) < self.size:
            if not wait([listener], 0.1):
                if self._process is None or self._process.poll() is not None:
                    return False
                if time.monotonic() > deadline:
                    return False
                continue
            link, _ = listener.accept()
            pid, user, _ = struct.unpack(
                "3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            )
            if user != os.geteuid():  # We unpickle what arrives.
                link.close()
                continue
            self._supervisors.append(pid)
            link.setblocking(True)
            connection = Connection(link.detach())
            self._connections[connection.recv()] = connection
        return True

    def _broadcast(self, message: bytes) -> None:
        for link in self._connections.values():
            with suppress(OSError):  # Reading will report it.
                link.send_bytes(message)

    def _collect(self, seconds: float, first_rank: int = 0) -> dict[int, Status]:
        """Wait for all to answer, or for a little while after the first has failed."""
        pending = {link: first_rank + rank for rank, link in self._connections.items()}
        statuses: dict[int, Status] = {}
        self._receive(pending, statuses, seconds)
        if pending and faults.failure(statuses) is None:
            self._broadcast(INSPECT)
            self._receive(pending, statuses, _INSPECT_SECONDS)
            statuses.update({rank: Status(Snapshot()) for rank in pending.values()})
            if any(isinstance(status.state, Snapshot) for status in statuses.values()):
                raise faults.failure(statuses) or faults.hang(statuses, seconds)
            # All finished at the last moment, but their snapshots are still to come.
            raise RankError(first_rank, f"timed out after {seconds:g} s")
        return statuses

    def _receive(
        self, pending: dict[Connection, int], statuses: dict[int, Status], seconds: float
    ) -> None:
        deadline = time.monotonic() + seconds
        while pending and (left := deadline - time.monotonic()) > 0:
            for link in wait(list(pending), min(left, 60)):
                assert isinstance(link, Connection)
                try:
                    status = link.recv()
                except (EOFError, OSError):
                    status = Status(Died(None, time.time()))
                statuses[pending.pop(link)] = status
                if isinstance(status.state, Died | Raised):
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)

    def kill(self) -> None:
        """Safe from any thread. SIGKILL at once: a rank has nothing to save."""
        self.closed = True
        for pid in self._supervisors:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        if self._process is not None:
            self._process.kill()

    def close(self) -> None:
        """Returns when the processes are gone, and their GPU memory with them."""
        self.kill()
        for link in self._connections.values():
            link.close()
        if self._process is not None:
            self._process.wait()
        deadline = time.monotonic() + _EXIT_SECONDS
        while _any_alive(self._supervisors) and time.monotonic() < deadline:
            time.sleep(0.02)
        self._connections, self._supervisors = {}, []
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)


def _any_alive(process_groups: list[int]) -> bool:
    for path in Path("/proc").glob("[0-9]*/stat") if process_groups else ():
        with suppress(OSError, ValueError):
            state, _, group, *_ = path.read_text().rpartition(")")[2].split()
            if state != "Z" and int(group) in process_groups:
                return True
    return False
