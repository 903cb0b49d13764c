"""Running the program, and putting together what its processes wrote down."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..errors import FusecheckError
from ..files import locked
from ..plan import Plan, RankPlan, rank_from_json

FOLDER_VARIABLE, SCHEDULER_VARIABLE = "FUSECHECK_RUN_FOLDER", "FUSECHECK_RUN_SCHEDULER"


def record(arguments: Sequence[str], name: str, scheduler: str) -> tuple[int, Plan | None]:
    """The exit status of `python ARGUMENTS`, and its plan if it compiled anything."""
    startup = str(Path(__file__).with_name("startup"))
    with tempfile.TemporaryDirectory(prefix="fusecheck-run-") as folder:
        path = os.pathsep.join(filter(None, (startup, os.environ.get("PYTHONPATH"))))
        variables = {"PYTHONPATH": path, FOLDER_VARIABLE: folder, SCHEDULER_VARIABLE: scheduler}
        with subprocess.Popen([sys.executable, *arguments], env=os.environ | variables) as program:
            # A server is stopped by a signal, and its plan is still wanted. Ctrl-C reaches it
            # through the terminal.
            handlers = {
                signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),
                signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: program.terminate()),
            }
            status = program.wait()
            for number, handler in handlers.items():
                signal.signal(number, handler)
        return status if status >= 0 else 128 - status, _assembled(Path(folder), name, scheduler)


def _assembled(folder: Path, name: str, scheduler: str) -> Plan | None:
    ranks: dict[int, RankPlan] = {}
    records = [
        json.loads(line)
        for file in sorted(folder.iterdir())
        for line in file.read_text().splitlines(keepends=True)
        if line.endswith("\n")
    ]
    if not records:
        return None
    for entry in records:
        latest = rank_from_json(entry["rank"])
        latest.graphs[:0] = ranks[latest.rank].graphs if latest.rank in ranks else []
        ranks[latest.rank] = latest
    device, world_size = records[-1]["device"], max(entry["world_size"] for entry in records)
    target = "cpu" if device == "cpu" else "cuda"
    plan = Plan(
        name,
        records[0]["torch"],
        target,
        device,
        scheduler,
        world_size,
        [ranks[r] for r in sorted(ranks)],
    )
    plan.notes.append("not compared with eager: the program was only recorded")
    return plan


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
