"""Import paths of released versions, which still lead to their modules."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_IN_PLAN = ("assertions", "categories", "collectives", "dataflow", "filecheck", "outline", "rules")
MOVED = {
    **{name: f"common.{name}" for name in ("errors", "files", "settings")},
    **{name: f"plan.{name}" for name in _IN_PLAN},
    "job": "workload.job",
    "report.align": "common.sequences",
    "report.folding": "report.misses",
    "report.markdown": "golden.markdown",
    "report.words": "report.phrases",
    "targets.compare": "targets.checks.compare",
    "testing": "pytest_plugin",
    "testing.fixture": "pytest_plugin.fixture",
}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, self) if package == "fusecheck" and old in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        new = MOVED[module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = importlib.import_module(f"fusecheck.{new}")
