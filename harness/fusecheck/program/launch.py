"""Running the program as it is, and putting together what its processes wrote down."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ..common.errors import FusecheckError
from ..common.files import is_special, locked
from ..common.text import count
from ..plan import Plan
from ..plan.plan import FAILED
from ..ranks.assembly import assemble
from ..targets.description import machine_of
from ..targets.gpus import find_gpus
from .endings import ENDINGS, handling, kill_processes_of
from .journal import answers
from .request import ProgramRequest


def record(program: ProgramRequest) -> tuple[int, Plan | None]:
    """The program's exit status, and its plan if it compiled or launched anything."""
    received: list[int] = []

    def pass_on(number: int, frame: Any) -> None:
        """A server is stopped by a signal, and its plan is still wanted."""
        received.append(number)
        if number in ENDINGS:  # Ctrl-C reaches it through the terminal.
            process.send_signal(number)

    with tempfile.TemporaryDirectory(prefix="fusecheck-run-") as name:
        command, folder = [sys.executable, *program.python_arguments], Path(name)
        with (
            subprocess.Popen(command, env=program.variables(os.environ, folder)) as process,
            handling(dict.fromkeys((signal.SIGINT, *ENDINGS), pass_on)),
        ):
            status = process.wait()
            if received:
                kill_processes_of(folder)
        status = status if status >= 0 else 128 - status
        done, world_size = answers([folder], "the program was only recorded")
    if not done:
        return status, None
    steps = count(done[0].plan.steps, "step")
    notes = [f"{FAILED} after {steps}, with status {status}"] if status and not received else []
    target = "cpu" if done[0].device == "cpu" else "cuda"
    machine = machine_of(find_gpus()) if target == "cuda" else None
    return status, assemble(
        program.subject, done, target=target, world_size=world_size, machine=machine, notes=notes
    )


def save_with_other_ranks(plan: Plan, path: Path) -> Plan:
    """Under torchrun each rank has its own `fusecheck run`, and adds its part to one file."""
    launch = [os.environ.get(name) for name in ("TORCHELASTIC_RUN_ID", "MASTER_PORT")]
    if launch[0] is None or is_special(path):
        plan.save(path)
        return plan
    one_machine = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
    plan.notes.append(
        f"torchrun job {launch[0]}, port {launch[1]}" + f", process {os.getppid()}" * one_machine
    )
    with locked(path.absolute().parent):
        try:
            earlier = Plan.load(path)
        except FusecheckError:
            earlier = plan
        if plan.notes[-1] in earlier.notes:  # The last note names this launch of torchrun.
            plan.notes = list(dict.fromkeys([*earlier.notes, *plan.notes]))
            ranks = {rank.rank: rank for rank in (*earlier.ranks, *plan.ranks)}
            plan.ranks = [ranks[number] for number in sorted(ranks)]
        plan.save(path)
    return plan
