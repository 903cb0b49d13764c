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
from ..repro.trials import Trials, warming_up
from ..repro.written import Written
from ..runner import Mismatch, Runner
from ..targets.description import BUILT_IN
from ..workload.job import check_scheduler
from ..workload.reference import WorkloadRef
from . import sources


class Reproducer:
    """Without `--repro`, it does nothing."""

    def __init__(self, options: argparse.Namespace) -> None:
        _check_options(options)
        self._options, self._is_wanted = options, options.repro is not None
        self._runner: Runner

    def write_from_saved(self, plan: Plan) -> None:
        """Reproduce a saved plan's miss, on the plan's own device if that is known here."""
        if not self._is_wanted:
            return
        if self._options.miss is None and (plan.matches_eager is False or plan.failure):
            _say("a saved plan gives scripts for its misses only: a failure needs the workload")
        check_scheduler("stock" if plan.is_imported or plan.is_profiled else plan.scheduler)
        is_known = plan.device in (*BUILT_IN, "cpu")
        with Runner(plan.device if is_known else self._options.target) as self._runner:
            self.write_miss(plan)

    @contextmanager
    def beside_workload(self) -> Iterator[None]:
        """Scripts get ranks of their own, since the workload may patch torch in its ranks."""
        if not self._is_wanted:
            yield
            return
        with Runner(self._options.target) as self._runner, warming_up(self._runner):
            yield

    @contextmanager
    def writing_faults(self) -> Iterator[str | None]:
        """Gives the file in which to list the graphs. A failure is reproduced, and then raised."""
        if not self._is_wanted:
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
                    self._write_fault(fault, log)
                except (FusecheckError, OSError) as obstacle:
                    # A failure to write the script must not hide the original one.
                    _say(f"fusecheck: {obstacle}")
                raise

    def write_miss(self, plan: Plan) -> None:
        if self._is_wanted:
            entry = choose_miss(plan, self._options.miss or 1)
            _say(f"shrinking the {entry.miss.category} miss on {entry.miss.buffer}")
            self._write(reproduce_miss(plan, entry, self._trials(plan.scheduler)))

    def _write_fault(self, fault: FusecheckError, log: Path) -> None:
        if isinstance(fault, Mismatch) and self._options.miss is not None:
            return self.write_miss(fault.plan)
        _say("the workload has failed; looking for a few ops that fail alike")
        trials = self._trials(self._options.scheduler, "compile_kernels", "interpret")
        self._write(reproduce_fault(fault, log, trials))

    def _trials(self, scheduler: str, *checks: str) -> Trials:
        arguments = {name: getattr(self._options, name) for name in ("timeout", *checks)}
        return Trials(self._runner, scheduler, arguments)

    def _write(self, written: Written) -> None:
        write_atomically(self._options.repro, written.text)
        lines = len(written.text.splitlines())
        _say(f"wrote {self._options.repro}: {lines} lines, seen to show {written.shows}")


def _check_options(options: argparse.Namespace) -> None:
    """Check the options early, so that a slip costs neither a compilation nor a file."""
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


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
