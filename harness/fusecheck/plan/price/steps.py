"""The timelines of a plan's ranks: played out, or as a profiler has measured them."""

from collections.abc import Sequence

from ...costs.machine import Machine
from ..model import RankPlan
from ..step import Step
from .demand import fitted
from .launches import Price, Pricer
from .playout import play
from .queue import PriceOf, Queued, queue_of
from .serving import as_served
from .timeline import Span, Timeline


def timelines(ranks: Sequence[RankPlan], pricer: Pricer, world_size: int) -> list[Timeline]:
    """A timeline for each rank that has a step."""
    steps = [(rank, rank.step) for rank in ranks if rank.step]
    if any(step.profile for _, step in steps):
        return [measured(rank.rank, step) for rank, step in steps]
    queues = {
        rank.rank: served_queue(rank, step, pricer.price, pricer.machine) for rank, step in steps
    }
    return play(queues, fitted()["host"], world_size)


def served_queue(rank: RankPlan, step: Step, price_of: PriceOf, machine: Machine) -> list[Queued]:
    queue = queue_of(rank, step, price_of, fitted()["host"])
    return as_served(queue, step.serving, machine) if step.serving else queue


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
