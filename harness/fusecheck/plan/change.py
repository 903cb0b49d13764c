"""One change between two plans, and whether it is for the worse."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..common.text import duration, name_ranks
from .launch import Launch

VERDICTS = ("regression", "improvement", "neutral")
SETBACK = "setback"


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
    rule: str = ""
    """The one of `RULES` that gives its verdict. Without one, the step's price does."""
    leaning: int = field(default=0, repr=False)
    """Above 0 if it costs time other than that of its launches, and below 0 if it saves some.

    Such a change is a setback, even where the host or the cache hides it at these sizes.
    """
    microseconds: float | None = None
    """How much longer its launches take in a step, where both sides have exact prices."""

    @property
    def heading(self) -> str:
        where = f" on {name_ranks(self.ranks)}" if self.ranks else ""
        times = f", {self.times} times" * (self.times > 1)
        more = self.microseconds or 0
        cost = f" ({duration(abs(more))} {'more' if more > 0 else 'less'})" * (abs(more) >= 0.05)
        return f"{self.verdict}{where}{times}: {self.summary}{cost}"


RULES = {
    "fit": "the step no longer fits the GPU",
    "peak": "the peak of memory has grown by more than 1%",
    "split": "a kernel or a collective has split, and its parts are not clearly faster",
    "wider float": "a launch works in a wider float",
    "other collective": "a collective reduces in another way, or among other ranks",
    "static size": "a dynamic size has become static, or a graph serves fewer sizes",
    "recompile": "more graphs are compiled again",
    "eager": "a rank compiles nothing any more, or CUDA graphs no longer take a graph",
    SETBACK: "a change that costs time in a larger step has not made this one faster",
    "unpriced setting": "a kernel has other tiles, another switch or unaligned pointers",
    "ranks": "ranks that agreed no longer do",
}
"""What is a regression although no time shows it."""


def by_price(
    summary: str,
    details: Sequence[str] = (),
    before: Sequence[Launch] = (),
    after: Sequence[Launch] = (),
    leaning: int = 0,
) -> Change:
    """It is neutral until the whole step has been priced."""
    return Change("neutral", summary, [*details], [], 1, [*before], [*after], leaning=leaning)


def by_rule(
    rule: str,
    summary: str,
    details: Sequence[str] = (),
    before: Sequence[Launch] = (),
    after: Sequence[Launch] = (),
) -> Change:
    assert rule in RULES
    return Change("regression", summary, [*details], [], 1, [*before], [*after], rule)


def verdict_of(more: float) -> str:
    return "regression" if more > 0 else "improvement" if more < 0 else "neutral"
