"""Python imports this at start-up when `fusecheck run` has put this folder on its path."""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


class _AfterInductor:
    """Starts recording once the program has imported Inductor itself, under its own settings."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name != "torch._inductor.compile_fx":
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_record(module: ModuleType) -> None:
            execute(module)
            sys.meta_path.remove(self)
            if importlib.util.find_spec("fusecheck") is None:
                sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(_HERE))))
            importlib.import_module("fusecheck.program.recording").start()

        spec.loader.exec_module = execute_and_record
        return spec


def _run_the_one_we_shadow() -> None:
    others = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _AfterInductor())
_run_the_one_we_shadow()
