"""One change between two plans, and whether it is for the worse."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..common.text import count, duration, name_ranks, short_source
from .launch import Launch

VERDICTS = ("regression", "improvement", "neutral")
SETBACK = "setback"
OVERLAP, HOST = "overlap", "host"
_CAUSES_SHOWN, _EFFECTS_SHOWN, _DETAILS_SHOWN = 3, 5, 13


@dataclass(frozen=True)
class Cause:
    text: str
    """The explanation, which is empty where only the place is known."""
    sources: tuple[str, ...] = ()
    edit: str = ""
    """The text of its line, if a change in that line's work is the cause."""
    is_weak: bool = False
    """False only if the line is new and these launches compute it."""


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
    """The key in `RULES` that gives the verdict. If it is empty, the step's price decides."""
    leaning: int = field(default=0, repr=False)
    """Above 0 if it costs time other than that of its launches, and below 0 if it saves some.

    Such a change is a setback, even where the host or the cache hides it at these sizes.
    """
    causes: list[Cause] = field(default_factory=list)
    is_explained: bool = field(default=False, repr=False)
    """True if its cause is certain, so that no edited line is looked for."""
    effects: list["Change"] = field(default_factory=list, repr=False)
    """The other changes that have its cause. Its time includes theirs."""
    topic: str = field(default="", repr=False)
    """Changes with the same topic are reported together, unless an edit explains them."""
    precedence: int = field(default=0, repr=False)
    """Among changes that are reported together, the highest precedence gives the heading."""
    reshapes_graphs: bool = field(default=False, repr=False)
    moves_launches: bool = field(default=False, repr=False)
    """Whether the graphs or their runs change, and whether launches come and go as a result."""
    delays: str = field(default="", repr=False)
    """`OVERLAP` or `HOST`, if it changes how long the GPU waits for communication or the host."""
    cost: float = 0
    waiting: float = 0
    """The extra microseconds in a step: `cost` in launches, and `waiting` while the GPU waits."""
    is_priced: bool = field(default=False, repr=False)
    is_rough: bool = field(default=False, repr=False)
    """`is_priced` is set if the times mean anything, `is_rough` if a side lacks a full price."""

    @property
    def microseconds(self) -> float | None:
        """How much longer the change makes a step, or None unless both sides have exact prices."""
        return round(self.cost + self.waiting, 2) if self.is_priced and not self.is_rough else None

    @property
    def source(self) -> str | None:
        """The user's line, as `file:line: text`."""
        return next((source for cause in self.causes for source in cause.sources), None)

    @property
    def time(self) -> str:
        more = (self.cost + self.waiting) * self.is_priced
        amount = f"{'roughly ' * self.is_rough}{duration(abs(more))}"
        return f"{amount} {'more' if more > 0 else 'less'}" * (abs(more) >= 0.05)

    @property
    def label(self) -> str:
        where = f" on {name_ranks(self.ranks)}" if self.ranks else ""
        return self.verdict + where + f", {self.times} times" * (self.times > 1)

    @property
    def heading(self) -> str:
        return f"{self.label}: {self.summary}" + f" ({self.time})" * bool(self.time)

    @property
    def brief(self) -> str:
        """The heading without the verdict."""
        remarks = ", ".join(filter(None, [f"{self.times} times" * (self.times > 1), self.time]))
        return self.summary + f" ({remarks})" * bool(remarks)

    def explanation(self, everything: bool = False) -> list[str]:
        """The lines under the heading: the causes, and then the evidence."""
        return [*self.cause_lines(everything), *self.evidence(everything)]

    def cause_lines(self, everything: bool = False) -> Iterator[str]:
        latest: tuple[str, ...] = ()
        for cause in self.causes[: None if everything else _CAUSES_SHOWN]:
            places = map(short_source, cause.sources if cause.sources != latest else ())
            yield from [cause.text] * bool(cause.text)
            yield from (f"  {x}" if cause.text else f"at {x}" for x in places)
            latest = cause.sources

    def evidence(self, everything: bool = False) -> Iterator[str]:
        effects = self.effects[: None if everything else _EFFECTS_SHOWN]
        yield from (f"also: {effect.brief}" for effect in effects)
        if rest := len(self.effects) - len(effects):
            yield f"also: {count(rest, 'smaller change')}"
        yield from (details := self.details[: None if everything else _DETAILS_SHOWN])
        if rest := len(self.details) - len(details):
            yield f"and {count(rest, 'more line')}"


RULES = {
    "fit": "the step no longer fits the GPU",
    "peak": "the peak of memory has grown by more than 1%",
    "split": "a kernel or a collective has split, and its parts are not clearly faster",
    "wider float": "a launch works in a wider float",
    "other collective": "a collective reduces in another way, or in another group of the same size",
    "static size": "a dynamic size has become static, or a graph serves fewer sizes",
    "recompile": "more graphs are compiled again",
    "eager": "a rank compiles nothing any more, or CUDA graphs no longer take a graph",
    SETBACK: "a change that costs time in a larger step has not made this one faster",
    "unpriced setting": "a kernel has other tiles, another switch or unaligned pointers",
    "ranks": "ranks that agreed no longer do",
}
"""The changes that count as regressions even if no time shows them."""


def by_price(
    summary: str,
    details: Sequence[str] = (),
    before: Sequence[Launch] = (),
    after: Sequence[Launch] = (),
    leaning: int = 0,
) -> Change:
    """A change that the step's price will judge. It is neutral until then."""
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
