"""Starting a program once for each rank of a target, as torchrun would, and waiting for all."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import FusecheckError, RankError
from ..common.text import name_ranks
from ..ranks import middle
from ..ranks.supervisor import die_with_parent
from ..targets.described.mailbox import Mailbox
from ..targets.outcome import Done, nothing_to_guard
from .endings import kill_processes_of
from .failures import failure_of
from .forks import FORKED
from .journal import answers, has_stopped, steps_made
from .request import FORKS_VARIABLE, TRACE_VARIABLE, ProgramRequest

_EXIT_SECONDS = 10.0
"""How long a program may take to clear up once it has made its steps."""
_POLL_SECONDS, _DEADLOCK_SECONDS, _TRACE_SECONDS = 0.05, 3.0, 30


class RankProcess:
    """One rank's process. All that it starts is in its process group."""

    def __init__(
        self, program: ProgramRequest, rank: int, variables: Mapping[str, str], folder: Path
    ) -> None:
        self.rank, self.folder = rank, folder
        self.folder.mkdir()
        self.seconds = 0.0
        """How long it has run, without the time that it waited for other ranks' messages."""
        self._stopped_at: float | None = None
        with open(self.folder / "log", "wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, *program.python_arguments],
                env=program.variables(variables, self.folder),
                stdin=subprocess.DEVNULL,
                stdout=log if rank else None,
                stderr=log if rank else None,
                start_new_session=True,
                preexec_fn=die_with_parent,
            )

    def status(self) -> int | None:
        """None while it runs. What goes wrong after the last step does not count."""
        status = self._process.poll()
        if not has_stopped(self.folder):
            self._stopped_at = None
            return status
        self._stopped_at = self._stopped_at or time.monotonic()
        overdue = time.monotonic() - self._stopped_at > _EXIT_SECONDS
        return 0 if status is not None or overdue else None

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        kill_processes_of(self.folder)


@dataclass
class Outcome:
    folders: dict[int, Path]
    """The journals of each rank that was started."""
    failure: FusecheckError | None
    traced: dict[int, Done | None]
    suspects: list[int]
    """The middle ranks that were traced, and those of them that were then compiled."""


@dataclass
class Launcher:
    program: ProgramRequest
    variables: Mapping[int, Mapping[str, str]]
    """Those of every rank, since a rank that was left out is started if another waits for it."""
    captured: Sequence[int]
    shared: Path
    at_once: int
    timeout: float | None
    """For each rank."""
    are_independent: bool
    """Whether ranks can go on when one has failed, as on a described GPU."""
    traces_others: bool
    """Whether the ranks that are left out are traced, to see if one of them differs."""

    def __call__(self) -> Outcome:
        self._mailbox, self._queue = Mailbox(self.shared), list(self.captured)
        self._started: dict[int, RankProcess] = {}
        self._running: list[RankProcess] = []
        self._failure: FusecheckError | None = None
        self._steps_at_failure, self._stuck_seconds = 0, 0.0
        traced, suspects = dict[int, Done | None](), list[int]()
        try:
            self._run_queue()
            if self.traces_others and not self._failure and (done := self._answers()):
                traced = self._trace(middle.ranks_to_trace(len(self.variables), self._started))
                suspects = middle.ranks_to_compile(done, traced)
                self._queue += suspects
                self._run_queue()
        finally:
            for launch in self._started.values():
                launch.kill()
        folders = {rank: launch.folder for rank, launch in sorted(self._started.items())}
        return Outcome(folders, self._failure, traced, suspects)

    def _run_queue(self) -> None:
        while self._queue or self._running:
            before = time.monotonic()
            time.sleep(_POLL_SECONDS)
            self._watch(time.monotonic() - before)

    def _answers(self) -> list[Done]:
        """Empty where no rank is left, or where the run has nothing to guard."""
        if len(self._started) == len(self.variables):
            return []
        done, _ = answers([launch.folder for launch in self._started.values()], "")
        return (
            [] if nothing_to_guard("", [x.plan for x in done], self.program.allow_eager) else done
        )

    def _trace(self, ranks: Sequence[int]) -> dict[int, Done | None]:
        first, folder = self.variables[ranks[0]], self.shared / "traced"
        places = [dict(self.variables[rank].items() - first.items()) for rank in ranks]
        seconds = round(_TRACE_SECONDS + 2 * max(x.seconds for x in self._started.values()))
        forks = json.dumps({"places": places, "seconds": seconds})
        variables = {**first, FORKS_VARIABLE: forks, TRACE_VARIABLE: "1", "OMP_NUM_THREADS": "1"}
        process = RankProcess(self.program, ranks[0], variables, folder)
        try:
            process.wait(seconds * (1 + len(ranks)))
        finally:
            process.kill()
        found = {answer.plan.rank: answer for answer in answers([folder], "")[0]}
        # The program never asked for its rank, so all ranks are alike.
        is_one = not (folder / FORKED).exists()
        return {
            rank: next(iter(found.values()), None) if is_one else found.get(rank) for rank in ranks
        }

    def _watch(self, elapsed: float) -> None:
        awaited = {x.rank: self._mailbox.awaited_by(x.rank) for x in self._running}
        waits = {rank: x for rank, x in awaited.items() if x is not None and x in self.variables}
        self._queue += {x for x in waits.values() if x not in (*self._started, *self._queue)}
        if self._queue and len(self._running) - len(waits) < self.at_once:
            self._start(self._queue.pop(0))
        is_stuck = not self._queue and waits and len(waits) == len(self._running)
        self._stuck_seconds = self._stuck_seconds + elapsed if is_stuck else 0
        if self._stuck_seconds > _DEADLOCK_SECONDS:
            what = f"{name_ranks(waits)} wait for each other's objects or barriers"
            self._fail(self._running[0], RankError(self._running[0].rank, what))
        for launch in list(self._running):
            launch.seconds += 0 if launch.rank in waits else elapsed
            if launch in self._running:
                self._check(launch)

    def _start(self, rank: int) -> None:
        folder = self.shared / f"rank-{rank}"
        self._started[rank] = RankProcess(self.program, rank, self.variables[rank], folder)
        self._running.append(self._started[rank])

    def _check(self, launch: RankProcess) -> None:
        status = launch.status()
        if status:
            self._fail(launch, failure_of(self.program, launch.rank, launch.folder, status))
        elif status == 0 or (self._failure and steps_made(launch.folder) >= self._steps_at_failure):
            self._end(launch)
        elif self.timeout is not None and launch.seconds > self.timeout:
            advice = "" if self.program.steps else "\nTo stop it early, give steps."
            self._fail(
                launch, RankError(launch.rank, f"timed out after {self.timeout:g} s{advice}")
            )

    def _fail(self, launch: RankProcess, failure: FusecheckError) -> None:
        """After a whole step, the other ranks may get as far, so that the step has a Plan."""
        self._end(launch)
        if self._failure is None:
            self._failure, self._steps_at_failure = failure, steps_made(launch.folder)
        if not (self.are_independent and steps_made(launch.folder)):
            self._queue, self._running = [], []

    def _end(self, launch: RankProcess) -> None:
        if self._failure or launch.status() is None:
            launch.kill()
        self._running.remove(launch)
        self._mailbox.mark_ended(launch.rank)
