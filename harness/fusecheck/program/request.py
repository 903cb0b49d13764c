"""A program to record, and how its processes are told what to do."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from ..common import secrets
from ..common.errors import UsageError
from ..ranks.assembly import Subject
from ..workload.job import check_scheduler
from ..workload.reference import pack

FOLDER_VARIABLE = "FUSECHECK_RUN_FOLDER"
SCHEDULER_VARIABLE = "FUSECHECK_RUN_SCHEDULER"
CONFIG_VARIABLE = "FUSECHECK_RUN_CONFIG"
STEPS_VARIABLE = "FUSECHECK_RUN_STEPS"
TARGET_VARIABLE = "FUSECHECK_RUN_TARGET"
"""`described`, `cuda` or `cpu`. Unset where the program or the user's launcher starts the ranks."""
TRACE_VARIABLE = "FUSECHECK_RUN_ONLY_TRACES"
FORKS_VARIABLE = "FUSECHECK_RUN_FORKS"
"""For the process that stands for all ranks to trace: their variables, and a time limit."""

WhenImported = Callable[[str, Callable[[ModuleType], None]], None]


@dataclass(frozen=True)
class ProgramRequest:
    name: str
    """A script's path, or a module's name."""
    is_module: bool
    arguments: tuple[str, ...]
    scheduler: str = "stock"
    steps: int | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    """Inductor's options."""
    allow_eager: bool = False
    """Whether it may compile nothing."""

    @classmethod
    def of(
        cls,
        command: Sequence[str | os.PathLike[str]],
        scheduler: str,
        steps: int | None,
        config: Mapping[str, Any] | None = None,
        allow_eager: bool = False,
    ) -> ProgramRequest:
        """`command` is what follows `python`."""
        if isinstance(command, str | os.PathLike):
            raise UsageError("give the program as a list, such as ['train.py', '--lr', '0.1']")
        words = [str(word) for word in command]
        is_module = words[:1] == ["-m"]
        if not words[is_module:]:
            raise UsageError("give a script, or -m and a module")
        name, *arguments = words[is_module:]
        if not is_module and not os.path.exists(name):
            raise UsageError(f"there is no script {name!r}")
        if steps is not None and (type(steps) is not int or steps < 1):
            raise UsageError(f"the steps must be a whole number from 1, not {steps!r}")
        check_scheduler(scheduler)
        return cls(
            name, is_module, tuple(arguments), scheduler, steps, dict(config or {}), allow_eager
        )

    @property
    def python_arguments(self) -> list[str]:
        return ["-m" if self.is_module else "--", self.name, *self.arguments]

    @property
    def secrets(self) -> frozenset[str]:
        return secrets.find(self.arguments)

    @property
    def subject(self) -> Subject:
        words = shlex.join(secrets.hide(word, self.secrets) for word in self.arguments)
        params = {"args": words} if words else {}
        return Subject(self.name, self.scheduler, params, self.config, self.secrets)

    def variables(self, base: Mapping[str, str], folder: Path) -> dict[str, str]:
        """`base`, with what makes each Python process record itself into `folder`."""
        startup = str(Path(__file__).with_name("startup"))
        return {
            **base,
            "PYTHONPATH": os.pathsep.join(filter(None, (startup, base.get("PYTHONPATH")))),
            FOLDER_VARIABLE: str(folder),
            SCHEDULER_VARIABLE: self.scheduler,
            CONFIG_VARIABLE: pack(self.config, "config").hex(),
            STEPS_VARIABLE: str(self.steps or 0),
        }
