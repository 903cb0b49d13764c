"""The timelines of a plan's ranks: played out, or as a profiler has measured them."""

from collections.abc import Sequence

from ..model import RankPlan
from ..step import Step
from .demand import fitted
from .launches import Price, Pricer
from .playout import play
from .queue import queue_of
from .timeline import Span, Timeline


def timelines(ranks: Sequence[RankPlan], pricer: Pricer, world_size: int) -> list[Timeline]:
    """For each rank that has a step."""
    steps = [(rank, rank.step) for rank in ranks if rank.step]
    if any(step.profile for _, step in steps):
        return [measured(rank.rank, step) for rank, step in steps]
    host = fitted()["host"]
    queues = {rank.rank: queue_of(rank, step, pricer.price, host) for rank, step in steps}
    return play(queues, host, world_size)


def measured(rank: int, step: Step) -> Timeline:
    assert step.profile
    spans = [
        Span(x.launch, Price(at.end - at.start, at.part), x.stream, at.issued, at.start, at.end)
        for x, at in zip(step.in_order(), step.profile.kernels, strict=True)
        if x.launch
    ]
    return Timeline(rank, spans, step.profile.microseconds)


def slowest(found: Sequence[Timeline]) -> Timeline | None:
    longest = max((x.microseconds for x in found), default=0)
    alike = (x for x in found if x.microseconds >= 0.999 * longest)
    return max(alike, key=lambda x: x.busy_microseconds, default=None)
