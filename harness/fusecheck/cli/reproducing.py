"""`explain --repro`: choosing what to reproduce and where, and writing the script."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..common.errors import FusecheckError, UsageError
from ..common.files import write_atomically
from ..common.text import printable
from ..plan import Plan
from ..repro.faults import reproduce_fault
from ..repro.misses import choose_miss, reproduce_miss
from ..repro.trials import Trials
from ..repro.written import Written
from ..runner import Mismatch, Runner
from ..targets.description import BUILT_IN
from ..workload.job import check_scheduler
from ..workload.reference import WorkloadRef
from . import sources


def check_options(options: argparse.Namespace) -> None:
    """Checked now, so that a slip costs neither a compilation nor a file."""
    if options.repro is None:
        if options.miss is not None:
            raise UsageError("--miss chooses the miss for --repro: add --repro FILE")
        return
    if options.miss is not None and options.miss < 1:
        raise UsageError(f"misses are numbered from 1, so there is no miss {options.miss}")
    source = options.source
    if not sources.is_file(source):
        sources.check_is_workload(source)
        source = WorkloadRef.of(source).file
    others = {f"--{name}": getattr(options, name) for name in ("save", "csv", "trace", "html")}
    for name, path in {"SOURCE": source, **others}.items():
        if path and Path(path).resolve() == options.repro.resolve():
            raise UsageError(f"--repro would overwrite the file of {name}: choose another")


def write_miss(plan: Plan, options: argparse.Namespace, is_saved: bool = False) -> None:
    if options.repro is None:
        return
    if is_saved and options.miss is None and (plan.matches_eager is False or plan.failure):
        _say("a saved plan gives scripts for its misses only; for its failure, give the workload")
    entry = choose_miss(plan, options.miss or 1)
    check_scheduler(plan.scheduler)
    # A saved plan's miss is looked for on the device that it was seen on.
    target = plan.device if is_saved and plan.device in (*BUILT_IN, "cpu") else options.target
    _say(f"shrinking the {entry.miss.category} miss on {entry.miss.buffer}")
    with Runner(target) as runner:
        trials = Trials(runner, plan.scheduler, {"timeout": options.timeout})
        _write(reproduce_miss(plan, entry, trials), options.repro)


@contextmanager
def writing_faults(options: argparse.Namespace) -> Iterator[str | None]:
    """Gives the file in which to list the graphs. A failure is reproduced, and then raised."""
    if options.repro is None:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="fusecheck-repro-") as folder:
        log = Path(folder, "listings")
        try:
            yield str(log)
        except UsageError:
            raise
        except FusecheckError as fault:
            try:
                if isinstance(fault, Mismatch) and options.miss is not None:
                    write_miss(fault.plan, options)
                else:
                    _write_fault(fault, log, options)
            except (FusecheckError, OSError) as obstacle:  # It must not hide the failure itself.
                _say(f"fusecheck: {obstacle}")
            raise


def _write_fault(fault: FusecheckError, log: Path, options: argparse.Namespace) -> None:
    checks = {name: getattr(options, name) for name in ("compile_kernels", "interpret", "timeout")}
    _say("the workload has failed; looking for the few ops that fail alike")
    with Runner(options.target) as runner:
        _write(reproduce_fault(fault, log, Trials(runner, options.scheduler, checks)), options.repro)


def _write(written: Written, path: Path) -> None:
    write_atomically(path, written.text)
    _say(f"wrote {path}: {len(written.text.splitlines())} lines, seen to show {written.shows}")


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
