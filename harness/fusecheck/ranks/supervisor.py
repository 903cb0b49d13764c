"""A rank's outer process: `python -m fusecheck.ranks.supervisor TARGET ADDRESS FOLDER`.

It forks the worker before torch is imported, and never blocks on CUDA. So it can say how the
worker died, drain its output, and kill it the moment that the caller is gone, whatever it is doing.
"""

import ctypes
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import IO, Any, NoReturn

from .output import Output
from .status import Died, Snapshot, Status

INSPECT = b"inspect"
_ANSWER_SECONDS = 2.0
_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    parent = os.getppid()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


class _Supervisor:
    def __init__(self, caller: Connection, target: str, folder: str) -> None:
        self.caller = caller
        self.jobs, their_jobs = Pipe()
        self.inspections, their_inspections = Pipe()
        self.stacks: IO[bytes] = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        reading, writing = os.pipe()
        self.worker = os.fork()
        if self.worker == 0:
            for ours in (caller, self.jobs, self.inspections):
                ours.close()
            os.close(reading)
            self._become_worker(target, folder, their_jobs, their_inspections, writing)
        their_jobs.close()
        their_inspections.close()
        os.close(writing)
        self.output = Output(reading)

    def _become_worker(
        self, target: str, folder: str, jobs: Connection, inspections: Connection, output: int
    ) -> NoReturn:
        try:
            die_with_parent()
            os.dup2(output, 1)
            os.dup2(output, 2)
            from . import worker

            worker.serve(target, folder, jobs, inspections, self.stacks)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(1)

    def relay(self) -> None:
        alive = True
        while True:
            sources: list[Any] = [self.caller]
            sources += [self.output] * self.output.open + [self.jobs] * (not self.jobs.closed)
            ready, _, _ = select.select(sources, [], [], 0.1)
            if self.output in ready:
                self.output.drain()
            if self.jobs in ready:
                try:
                    state = self.jobs.recv()
                except (EOFError, OSError):
                    self.jobs.close()
                else:
                    self._report(state)
            if alive and (ended := os.waitpid(self.worker, os.WNOHANG))[0]:
                alive = False
                self._report(Died(os.waitstatus_to_exitcode(ended[1]), time.time()))
            if self.caller in ready:
                message = self.caller.recv_bytes()
                with suppress(OSError):  # The worker has just died, which the next round reports.
                    if alive and message == INSPECT:
                        self._report(self._snapshot())
                    elif alive:
                        self.jobs.send_bytes(message)

    def _report(self, state: Any) -> None:
        self.caller.send(Status(state, *self.output.take()))

    def _snapshot(self) -> Snapshot:
        self.inspections.send(None)
        if self.inspections.poll(_ANSWER_SECONDS):
            with suppress(EOFError):
                return self.inspections.recv()
        # It holds the GIL or has been stopped. faulthandler needs no GIL.
        os.kill(self.worker, signal.SIGUSR1)
        os.kill(self.worker, signal.SIGCONT)
        time.sleep(0.5)
        self.stacks.seek(0)
        lines = self.stacks.read().decode(errors="replace").splitlines()
        return Snapshot("\n".join(lines[:15]))


def main(target: str, address: str, folder: str) -> None:
    if os.getpgrp() != os.getpid():
        os.setsid()
    try:
        link = socket.socket(socket.AF_UNIX)
        link.connect(f"\0{address}")
        caller = Connection(link.detach())
        caller.send(int(os.environ.get("RANK", 0)))
        _Supervisor(caller, target, folder).relay()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
