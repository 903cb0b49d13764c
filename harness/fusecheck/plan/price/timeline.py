"""When each launch of a step runs, and what the step's time consists of."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from ..launch import Launch
from .launches import COMMUNICATION, COPIES, Price

EXPOSED, IDLE = "exposed communication", "idle"


@dataclass(slots=True)
class Span:
    launch: Launch
    price: Price
    stream: Hashable
    issued: float
    """When the host had issued the launch."""
    start: float
    end: float
    graph: int | None = None


@dataclass
class Timeline:
    rank: int
    spans: list[Span]
    microseconds: float
    """The time from the start of one step to the start of the next."""
    host_microseconds: float = 0

    @property
    def busy_microseconds(self) -> float:
        return sum(span.price.microseconds for span in self.spans)

    def parts(self) -> dict[str, float]:
        """The step's time by part. Where launches overlap, the time goes to those that compute."""
        computing = [x for x in self.spans if x.price.part not in (COMMUNICATION, COPIES)]
        copying = [x for x in self.spans if x.price.part == COPIES]
        parts: dict[str, float] = Counter()  # type: ignore[assignment]
        # A span also lasts while it waits for SMs, so each part gets its share by price.
        share = min(1, _covered(computing) / (sum(x.price.microseconds for x in computing) or 1))
        for price in (span.price for span in computing):
            parts[price.part] += share * (price.microseconds - price.communication)
        computed, with_copies = sum(parts.values()), _covered([*computing, *copying])
        parts[COPIES] = with_copies - _covered(computing)
        parts[EXPOSED] = _covered(self.spans) - computed - parts[COPIES]
        # The end of a step may run beside the start of the next, which hides transfers first.
        left = self.microseconds
        for name, time in parts.items():
            parts[name] = min(time, left)
            left -= parts[name]
        return {name: x for name, x in parts.items() if x > 1e-6} | {IDLE: left}

    def guesses(self) -> dict[str, float]:
        """The microseconds that are only a rough guess, for each reason. The largest first."""
        found: dict[str, float] = {}
        for price in (span.price for span in self.spans if span.price.guess):
            found[price.guess] = found.get(price.guess, 0) + price.microseconds
        return dict(sorted(found.items(), key=lambda x: -x[1]))


def _covered(spans: Iterable[Span]) -> float:
    covered, reached = 0.0, float("-inf")
    for span in sorted(spans, key=lambda x: x.start):
        covered += max(0, span.end - max(span.start, reached))
        reached = max(reached, span.end)
    return covered
