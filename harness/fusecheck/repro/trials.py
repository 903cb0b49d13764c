"""Compiling a script in a rank, to see what it shows."""

import io
import sys
from collections.abc import Mapping
from contextlib import redirect_stderr
from types import ModuleType
from typing import Any

from ..common.errors import FusecheckError
from ..plan import Plan
from ..runner import Runner
from ..workload import Case, Env
from .script import Script

Outcome = Plan | FusecheckError
_MODULE = "fusecheck_repro"


class Trials:
    """`runner` must not have run the user's code, which may have patched torch in its ranks."""

    def __init__(self, runner: Runner, scheduler: str, checks: Mapping[str, Any]) -> None:
        self.runner, self.scheduler, self._checks = runner, scheduler, checks
        self._outcomes: dict[tuple[Script, str], Outcome] = {}

    def outcome(self, script: Script, scheduler: str | None = None) -> Outcome:
        key = script, scheduler or self.scheduler
        if key not in self._outcomes:
            self._outcomes[key] = self._run(*key)
        return self._outcomes[key]

    def _run(self, script: Script, scheduler: str) -> Outcome:
        try:
            with redirect_stderr(io.StringIO()):  # The warnings of discarded scripts help nobody.
                return self.runner.run(
                    f"{__name__}:as_workload",
                    params={"text": script.text((), ())},
                    world_size=script.ranks,
                    scheduler=scheduler,
                    **self._checks,
                )
        except FusecheckError as error:
            return error


def as_workload(env: Env, text: str) -> Case:
    """The script's own function, inputs and options, compiled as its last lines would."""
    module = sys.modules[_MODULE] = ModuleType(_MODULE)  # Dynamo imports a function's module.
    names = vars(module)
    exec(compile(text, "repro.py", "exec"), names)
    if "cuda" in text:  # The interpreter's GPU is one that torch does not call available.
        names["device"] = env.device.type
    arguments = {"fullgraph": True, "options": names["options"]}
    return Case(names["fn"], names["inputs"](), compile=arguments)
