"""Check what torch.compile fuses, and repair what it misses.

Every pytest run imports this for the plugin, so each name is loaded when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import FusecheckError, RankError, UsageError

if TYPE_CHECKING:
    from .plan import Graph, Launch, Missed, Plan, RankPlan
    from .runner import Runner
    from .scheduler import fixed_scheduler
    from .scheduler.backend import Backend
    from .workload import Case, Env

__all__ = [
    "Backend",
    "Case",
    "Env",
    "FusecheckError",
    "Graph",
    "Launch",
    "Missed",
    "Plan",
    "RankError",
    "RankPlan",
    "Runner",
    "UsageError",
    "fixed_scheduler",
]
_MODULES = {
    "plan": ("Graph", "Launch", "Missed", "Plan", "RankPlan"),
    "runner": ("Runner",),
    "scheduler": ("fixed_scheduler",),
    "scheduler.backend": ("Backend",),
    "workload": ("Case", "Env"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name == module or name in names:
            found = importlib.import_module(f"{__name__}.{module}")
            return found if name == module else getattr(found, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
