"""One change between two plans, and whether it is for the worse."""

from dataclasses import dataclass, field

from ..common.text import name_ranks
from .launch import Launch

VERDICTS = ("regression", "improvement", "neutral")


@dataclass
class Change:
    verdict: str
    """`regression`, `improvement` or `neutral`."""
    summary: str
    details: list[str] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    times: int = 1
    before: list[Launch] = field(default_factory=list, repr=False)
    after: list[Launch] = field(default_factory=list, repr=False)
    is_fatal: bool = field(default=False, repr=False)
    """Whether the step can no longer run, which is told before all else."""

    @property
    def heading(self) -> str:
        where = f" on {name_ranks(self.ranks)}" if self.ranks else ""
        times = f", {self.times} times" * (self.times > 1)
        return f"{self.verdict}{where}{times}: {self.summary}"


def verdict_of(more: int) -> str:
    return "regression" if more > 0 else "improvement" if more < 0 else "neutral"
