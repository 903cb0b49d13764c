"""Compiling a script in a rank, to see what it shows."""

import io
import linecache
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, suppress
from types import ModuleType
from typing import Any

from ..common.errors import FusecheckError
from ..plan import Plan
from ..runner import Runner
from ..workload import Case, Env
from .script import Script

Outcome = Plan | FusecheckError
_MODULE, _FILE = "fusecheck_repro", "fusecheck_repro.py"
_WARM_UP = """
import torch
options = {}
fn = lambda x: x.softmax(-1)
inputs = lambda: [torch.empty(8, 8, device="cuda")]
"""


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


@contextmanager
def warming_up(runner: Runner) -> Iterator[None]:
    """Starts a described GPU's rank meanwhile. Real ranks would take the workload's GPUs."""

    def compile_something() -> None:
        with suppress(FusecheckError):  # The first trial meets the same error, and reports it.
            runner.run(f"{__name__}:as_workload", params={"text": _WARM_UP})

    thread = threading.Thread(target=compile_something, daemon=True)
    if runner.described_gpu:
        thread.start()
    try:
        yield
    finally:
        if thread.is_alive():
            runner.kill()
            thread.join()


def as_workload(env: Env, text: str) -> Case:
    """The script's own function, inputs and options, compiled as its last lines would."""
    # Dynamo treats a function otherwise if it finds no module or no source for it.
    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    linecache.cache[_FILE] = len(text), None, text.splitlines(keepends=True), _FILE
    names = vars(module)
    exec(compile(text, _FILE, "exec"), names)
    if "cuda" in text:  # The interpreter's GPU is one that torch does not call available.
        names["device"] = env.device.type
    arguments = {"fullgraph": True, "options": names["options"]}
    return Case(names["fn"], names["inputs"](), compile=arguments)
