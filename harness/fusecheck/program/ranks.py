"""Starting a program once for each rank of a target, as torchrun would, and waiting for all."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..common.errors import RankError
from ..ranks.supervisor import die_with_parent
from .failures import failure_of
from .journal import has_stopped
from .request import RANK_0_ENDED, Program

_EXIT_SECONDS = 10.0
"""How long a program may take to clear up once it has made its steps."""


class RankProcess:
    """One rank's process. All that it starts is in its process group."""

    def __init__(
        self, program: Program, rank: int, variables: Mapping[str, str], shared: Path
    ) -> None:
        self.rank, self.folder = rank, shared / f"rank-{rank}"
        self.folder.mkdir()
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

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def run_ranks(
    program: Program,
    variables: Mapping[int, Mapping[str, str]],
    shared: Path,
    at_once: int,
    timeout: float | None,
) -> Sequence[Path]:
    """Each rank's folder of journals. `timeout` is for each rank."""
    waiting = list(variables)
    launches: list[RankProcess] = []
    running: dict[RankProcess, float] = {}
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                rank = waiting.pop(0)
                launches.append(RankProcess(program, rank, variables[rank], shared))
                running[launches[-1]] = time.monotonic()
            time.sleep(0.05)
            for launch, started in list(running.items()):
                status = launch.status()
                if status:
                    raise failure_of(program, launch.rank, launch.folder, status)
                if status == 0:
                    del running[launch]
                    if launch.rank == 0:
                        (shared / RANK_0_ENDED).touch()
                elif timeout is not None and time.monotonic() - started > timeout:
                    advice = "" if program.steps else "\nTo stop it early, give steps."
                    raise RankError(launch.rank, f"timed out after {timeout:g} s{advice}")
    finally:
        for launch in launches:
            launch.kill()
    return [launch.folder for launch in launches]
