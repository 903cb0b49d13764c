"""What a rank answers to a job. It needs no torch."""

from collections.abc import Sequence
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
    fingerprint: int | None = None
    graph_runs: int | None = None
    """These tell whether a rank that was only traced is like this one."""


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


def nothing_to_guard(name: str, ranks: Sequence[RankPlan], allow_eager: bool) -> str | None:
    """Why these ranks make no Plan, if they do not."""
    has_launched = any(rank.step and rank.step.order for rank in ranks)
    if any(rank.graphs for rank in ranks) or (allow_eager and has_launched):
        return None
    if allow_eager:
        return f"nothing was launched: {name} ran no op on a tensor"
    lines = [f"nothing was compiled: no graph of {name} reached Inductor"]
    lines += (f"  graph break: {reason}" for rank in ranks[:1] for reason in rank.graph_breaks)
    advice = "To guard a step that compiles nothing, pass --allow-eager or allow_eager=True."
    return "\n".join(lines + [advice] * has_launched)
