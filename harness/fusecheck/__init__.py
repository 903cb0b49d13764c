"""Check what torch.compile fuses, and repair what it misses.

Every pytest run imports this for the plugin, so each name is loaded when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .common import __version__
from .common.errors import FusecheckError, RankError, UsageError

if TYPE_CHECKING:
    from .common.marker import end_step
    from .plan import Eager, Graph, Launch, Missed, Plan, RankPlan
    from .program.run import ProgramFailed
    from .runner import Mismatch, Runner
    from .scheduler import FixFailed, fixed_scheduler
    from .scheduler.backend import Backend
    from .torchrun.barriers import BarrierTimeout, PeerLeft, PeerStopped, TooFewRanks
    from .workload import Case, Env

_MODULES = {
    "common.marker": ("end_step",),
    "plan": ("Eager", "Graph", "Launch", "Missed", "Plan", "RankPlan"),
    "program.run": ("ProgramFailed",),
    "runner": ("Mismatch", "Runner"),
    "scheduler": ("FixFailed", "fixed_scheduler"),
    "scheduler.backend": ("Backend",),
    "torchrun.barriers": ("BarrierTimeout", "PeerLeft", "PeerStopped", "TooFewRanks"),
    "workload": ("Case", "Env"),
}
__all__ = ["FusecheckError", "RankError", "UsageError"]
__all__ += [name for names in _MODULES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name == module or name in names:
            found = importlib.import_module(f"{__name__}.{module}")
            return found if name == module else getattr(found, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
