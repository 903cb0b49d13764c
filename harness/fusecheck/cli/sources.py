"""Where a command gets a Plan: a saved plan, a log, or a workload in this or another Python."""

import dataclasses
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..common import settings
from ..common.errors import FusecheckError, UsageError
from ..common.files import open_text
from ..outputcode.importer import import_plan
from ..outputcode.lines import read_lines
from ..outputcode.logs import SIZE_LIMIT
from ..plan import Plan
from ..profiler.importer import begins_a_trace, import_folder, import_trace, pieces_of, traces_in
from ..report.progress import progress
from .options import SWITCHES

SOURCE_HELP = (
    "FILE:NAME of a workload, a saved plan, a profiler's trace, or a log or folder of Inductor"
)
_LINES_LOOKED_AT = 8
_FIRST_FIELD = re.compile(r'\s*\{\s*(?:"(\w*)|\}|$)')
_PLAN_FIELDS = {"format", "graphs", "ranks_agree", *(x.name for x in dataclasses.fields(Plan))}


def is_file(source: str) -> bool:
    return os.path.exists(source)


def read_plan(source: str) -> Plan:
    path = Path(source)
    try:
        with progress(f"reading {source}"):
            plan = _read_folder(path) if path.is_dir() else _read_file(path)
    except FusecheckError as error:
        if path.suffix == ".py" and not isinstance(error, UsageError):
            raise UsageError(f"{source} is not output code; name a workload as FILE:NAME") from None
        raise
    plan.prices |= settings.load(Path.cwd()).prices
    return plan


def _read_folder(path: Path) -> Plan:
    """Where a run has left both, its output code counts before its profile."""
    if not (traces := traces_in(path)):
        return import_plan(path)
    if any(path.rglob("output_code.py")) or any(path.rglob("*.log")):
        with suppress(FusecheckError):
            return import_plan(path)
    return import_folder(path, traces)


def _read_file(path: Path) -> Plan:
    """A pipe can be read only once, so the lines that tell what it holds are passed on."""
    with open_text(path) as text:
        lines = read_lines(text, path, SIZE_LIMIT)
        start = list(itertools.islice(filter(str.strip, lines), _LINES_LOOKED_AT))
        if begins_a_trace("".join(start)):
            return import_trace(path, itertools.chain(start, pieces_of(text)))
        read = Plan.read if _is_plan(start[:2], path) else import_plan
        return read(path, itertools.chain(start, lines))


def _is_plan(start: list[str], path: Path) -> bool:
    """A log may begin with JSON too, but then each of its records has a line."""
    opening = _FIRST_FIELD.match("".join(start))
    if not opening or (len(start) > 1 and start[0].rstrip().endswith("}")):
        return False
    is_record = "__output_code" in start[0][:4096]
    return not is_record and (opening[1] in _PLAN_FIELDS or path.suffix == ".json")


def check_is_workload(source: str) -> None:
    if ":" not in source:
        raise UsageError(f"there is no file {source!r}; a workload is given as FILE:NAME")


def plan_from_other_python(
    python: str, workload: str, target: str | None, arguments: dict[str, Any]
) -> Plan:
    """That environment needs only torch: it borrows this fusecheck."""
    command = [python, "-m", "fusecheck", "explain", "--json"]
    command += [
        f"--{name.replace('_', '-')}={arguments[name]}"
        for name in ("world_size", "scheduler", "timeout")
    ]
    command += [f"--param={name}={value!r}" for name, value in arguments["params"].items()]
    command += [f"--config={name}={value!r}" for name, value in arguments["config"].items()]
    command += [f"--{name.replace('_', '-')}" for name in SWITCHES if arguments[name]]
    # The other process reads the settings too.
    command += ["--no-all-ranks"] * (not arguments["all_ranks"])
    command += [f"--target={target}"] * bool(target)
    with tempfile.TemporaryDirectory() as folder:
        # Only the package, since the folder around it may hold this environment's torch.
        Path(folder, "fusecheck").symlink_to(Path(__file__).parents[1])
        path = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))
        try:
            done = subprocess.run(
                [*command, "--", workload],
                env=os.environ | {"PYTHONPATH": path},
                stdout=subprocess.PIPE,
                stderr=sys.__stderr__,
            )
        except OSError as error:
            raise UsageError(f"cannot run {python}: {error.strerror}") from None
    if done.returncode:
        kind = UsageError if done.returncode == 2 else FusecheckError
        raise kind(f"{workload} failed under {python}")
    return Plan.from_json(json.loads(done.stdout))
