"""Python imports this at start-up when `fusecheck run` has put this folder on its path."""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


class _ImportHooks:
    """Calls back once the program has imported a module itself, under its own settings."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Callable[[ModuleType], None]]] = {}

    def when_imported(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        if name in sys.modules:
            callback(sys.modules[name])
        else:
            self._waiting.setdefault(name, []).append(callback)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name not in self._waiting:
            return None
        others = (x for x in sys.meta_path if x is not self and hasattr(x, "find_spec"))
        specs = (finder.find_spec(name, path, target) for finder in others)
        spec: Any = next(filter(None, specs), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call_back(module: ModuleType) -> None:
            execute(module)
            for callback in self._waiting.pop(name, ()):
                callback(module)

        spec.loader.exec_module = execute_and_call_back
        return spec


def _ours(name: str) -> Any:
    if importlib.util.find_spec("fusecheck") is None:
        sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(_HERE))))
    return importlib.import_module(f"fusecheck.program.{name}")


def _run_the_one_we_shadow() -> None:
    others = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_hooks = _ImportHooks()
_hooks.when_imported("torch", lambda _: _ours("recording").Recording(_hooks.when_imported))
sys.meta_path.insert(0, _hooks)
if os.environ.get("FUSECHECK_RUN_TARGET") == "described":  # An uploader may never import torch.
    _ours("outbound").switch_off(_hooks.when_imported)
if "FUSECHECK_RUN_FORKS" in os.environ:
    _ours("forks").fork_at_first_question()
_run_the_one_we_shadow()
