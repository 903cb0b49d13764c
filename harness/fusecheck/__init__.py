"""Check what torch.compile fuses, and repair what it misses. Importing this imports no torch."""

from .errors import FusecheckError, RankError, UsageError
from .plan import Graph, Launch, Missed, Plan, RankPlan
from .runner import Runner
from .scheduler import fixed_scheduler
from .workload import Case, Env

__all__ = [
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
