"""What a rank answers to a job. It needs no torch."""

from dataclasses import dataclass, field

from ..plan import RankPlan


@dataclass
class Done:
    plan: RankPlan
    torch: str
    device: str
    mismatches: list[str] = field(default_factory=list)
    not_compared: str | None = None
    """Why results were not compared with eager's."""
    compile_seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    graphs_changed: dict[str, int] = field(default_factory=dict)
    """For each fix that acted, on how many graphs."""


@dataclass
class Raised:
    summary: str
    traceback: str = ""
    wrong_usage: bool = False
    culprit: int | None = None
    """The rank at fault, if that is not the one that raised."""
    at: float = 0.0
    rank_is_usable: bool = False
    """Whether the process can take another job."""
