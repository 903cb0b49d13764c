"""Measured kernels, as the fit of prices takes them."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from fusecheck.costs.machine import H100
from fusecheck.plan.price.demand import Demand
from fusecheck.plan.price.launches import GENERATED, demands_of
from fusecheck.plan.price.sizes import Sized
from fusecheck.plan.price.timeline import Span
from fusecheck.profiler.matching import Measured, match
from scripts.timed_steps import Timed

NOT_OF_THE_KERNEL = "extra"
"""Begins the family of what a measurement includes beside its kernel. It is fitted, and dropped."""


@dataclass
class Sample:
    demands: list[Demand]
    microseconds: float
    weight: float
    group: str
    """Samples are left out of a fit by whole groups."""
    source: str


def pairs_of(timed: Timed) -> list[tuple[Span, Measured]]:
    timeline, step = timed.plan.timeline, timed.profile.ranks[0].step
    assert timeline and step
    return [pair for pair in match(timeline.spans, step).pairs if pair[1].has_op]


def samples_of(timed: Timed) -> Iterator[Sample]:
    """A launch counts for more the longer it takes, and in a model for more than in a sweep."""
    times: dict[int, tuple[Span, list[float]]] = {}
    for span, measured in pairs_of(timed):
        if span.price.part != GENERATED:
            times.setdefault(id(span.price), (span, []))[1].append(measured.microseconds)
    for span, found in times.values():
        call = Sized.of(span.launch, {}, {})
        _, demands, guess = demands_of(call, H100)
        if "bytes" not in guess:
            time = statistics.median(found)
            weight = (min(time * len(found), 1000) / 100) ** 0.3 * (1 + ("seed" not in timed.name))
            yield Sample(demands, time, weight, timed.name, demands[0].family)
