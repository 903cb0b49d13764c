"""Running the program as it is, and putting together what its processes wrote down."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from ..common.errors import FusecheckError
from ..common.files import locked
from ..plan import Plan, RankPlan
from .journal import processes
from .request import Program

NOT_COMPARED = "not compared with eager"


def record(program: Program) -> tuple[int, Plan | None]:
    """The program's exit status, and its plan if it compiled anything."""
    with tempfile.TemporaryDirectory(prefix="fusecheck-run-") as name:
        command, folder = [sys.executable, *program.python_arguments], Path(name)
        with subprocess.Popen(command, env=program.variables(os.environ, folder)) as process:
            # A server is stopped by a signal, and its plan is still wanted. Ctrl-C reaches it
            # through the terminal.
            handlers = {
                signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),
                signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: process.terminate()),
            }
            status = process.wait()
            for number, handler in handlers.items():
                signal.signal(number, handler)
        return status if status >= 0 else 128 - status, assembled(program, [folder])


def assembled(
    program: Program,
    folders: Iterable[Path],
    why_not_compared: str = "the program was only recorded",
) -> Plan | None:
    """A program that starts ranks of its own does so in each launch, and the first one counts."""
    ranks: dict[int, RankPlan] = {}
    facts, notes = [], []
    for folder in folders:
        found: dict[int, RankPlan] = {}
        for process in processes(folder):
            notes += process.notes
            if latest := process.plan:
                facts.append(process.facts)
                if earlier := found.get(latest.rank):
                    latest.graphs[:0] = earlier.graphs
                    if latest.eager is not None:
                        latest.eager = [*(earlier.eager or ()), *latest.eager]
                    latest.steps = max(latest.steps, earlier.steps)
                    latest.invented = list(dict.fromkeys(earlier.invented + latest.invented))
                found[latest.rank] = latest
        ranks = found | ranks
    if not ranks:
        return None
    device = facts[-1]["device"]
    return Plan(
        workload=program.name,
        torch=facts[0]["torch"],
        target="cpu" if device == "cpu" else "cuda",
        device=device,
        scheduler=program.scheduler,
        world_size=max(fact["world_size"] for fact in facts),
        ranks=[ranks[number] for number in sorted(ranks)],
        notes=[f"{NOT_COMPARED}: {why_not_compared}", *dict.fromkeys(notes)],
    )


def save_with_other_ranks(plan: Plan, path: Path) -> Plan:
    """Under torchrun each rank has its own `fusecheck run`, and adds its part to one file."""
    launch = [os.environ.get(name) for name in ("TORCHELASTIC_RUN_ID", "MASTER_PORT")]
    if launch[0] is None:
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
        if earlier.notes == plan.notes:
            ranks = {rank.rank: rank for rank in (*earlier.ranks, *plan.ranks)}
            plan.ranks = [ranks[number] for number in sorted(ranks)]
        plan.save(path)
    return plan
