"""The two sides of a `diff`, and compiling one."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..common.errors import FusecheckError, UsageError
from ..plan import Plan
from ..program.request import ProgramRequest
from ..program.run import run_program
from ..report.progress import progress
from ..runner import Runner
from . import redirection, sources
from .checkout import Checkout

_ONLY_FOR_WORKLOADS = "params", "compile_kernels", "interpret", "measure_memory"


@dataclass(frozen=True)
class Side:
    source: str
    arguments: Mapping[str, Any]
    """The keyword arguments of `Runner.run`."""
    python: str | None = None
    command: tuple[str, ...] = ()
    """For a program, what follows `python`."""
    steps: int | None = None
    checkout: Checkout | None = None

    @property
    def is_saved(self) -> bool:
        return not self.command and sources.is_file(self.source)

    @property
    def file(self) -> Path | None:
        """None for a module."""
        is_workload = not self.command and not self.is_saved
        path = Path(self.source.rpartition(":")[0] if is_workload else self.source)
        return path if path.exists() and self.command[:1] != ("-m",) else None

    def check(self) -> None:
        if not self.command:
            if not self.is_saved:
                sources.check_is_workload(self.source)
        elif self.python or any(self.arguments[name] for name in _ONLY_FOR_WORKLOADS):
            raise UsageError(
                f"{self.source} is a program, so it takes no --param, --python or check of kernels"
            )

    def with_other(self, params: Mapping[str, Any] | None, options: Mapping[str, Any]) -> "Side":
        changed = {"config": {**self.arguments["config"], **options}}
        changed |= {} if params is None else {"params": dict(params)}
        return replace(self, arguments={**self.arguments, **changed})


class Compiler:
    """Ranks keep the modules that they have imported, so each checkout gets ranks of its own."""

    def __init__(self, target: str | None) -> None:
        self._target = target
        self._runner = Runner(target)
        self._latest: Checkout | None = None

    @property
    def is_described(self) -> bool:
        return self._runner.described_gpu is not None

    def plan(self, side: Side, doing: str = "") -> Plan:
        """Compile one side. The plan of a checkout still names the checkout's files."""
        if side.checkout is not self._latest:
            self._runner.close()
            self._runner, self._latest = Runner(self._target), side.checkout
        if checkout := side.checkout:
            side = replace(
                side,
                source=_moved_source(checkout, side.source),
                command=redirection.moved(checkout, side.command),
                arguments=redirection.moved(checkout, dict(side.arguments)),
                python=side.python and os.path.abspath(shutil.which(side.python) or side.python),
            )
        with redirection.inside(checkout) if checkout else nullcontext():
            if side.is_saved:
                with as_wrong_usage():
                    return sources.read_plan(side.source)
            if side.python:
                arguments = dict(side.arguments)
                return sources.plan_from_other_python(
                    side.python, side.source, self._target, arguments
                )
            with progress(doing or f"compiling {side.source}"):
                if side.command:
                    return self._run_program(side)
                return self._runner.run(side.source, **side.arguments)

    def _run_program(self, side: Side) -> Plan:
        given = side.arguments
        program = ProgramRequest.of(
            side.command, given["scheduler"], side.steps, given["config"], given["allow_eager"]
        )
        options = {name: given[name] for name in ("world_size", "all_ranks", "timeout")}
        with _printing_to_stderr():
            return run_program(self._runner, program, **options)

    def close(self) -> None:
        self._runner.close()


def _moved_source(checkout: Checkout, source: str) -> str:
    """A relative path may leave the repository and come back into it."""
    file, colon, name = (source, "", "") if os.path.exists(source) else source.rpartition(":")
    if not os.path.exists(file):
        return source
    path = os.path.abspath(file) if file.startswith("..") else file
    return f"{redirection.moved(checkout, path)}{colon}{name}"


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """What a program prints must not end up in the report."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


@contextmanager
def as_wrong_usage() -> Iterator[None]:
    """An input that cannot be judged must not get a regression's exit status."""
    try:
        yield
    except FusecheckError as error:
        raise UsageError(str(error)) from None
