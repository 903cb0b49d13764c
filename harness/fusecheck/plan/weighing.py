"""Whether a step has become slower, by its price and beyond that price's error."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from .launch import Launch
from .memory import NOISE
from .model import Graph, RankPlan
from .outline import launch_line
from .price.demand import fitted
from .price.launches import EAGER, NO_SIZES, Price, Pricer
from .price.playout import play
from .price.queue import PriceOf, Queued
from .price.steps import served_queue
from .price.timeline import IDLE, Timeline
from .step import Event, Step

Pair = tuple[RankPlan, RankPlan]
_HOST_ERROR, _NOTICED, _CLEARLY_SLOWER = 0.3, 0.005, 0.05
"""`_NOTICED` and `_CLEARLY_SLOWER` are shares of the step's time."""
_ANY_LAUNCH = Price(2, EAGER)


@dataclass(frozen=True)
class _Difference:
    microseconds: float
    error: float

    @property
    def sign(self) -> int:
        """1 for a loss, -1 for a gain, else 0.

        To be cautious, a loss needs only half the margin.
        """
        return int(self.microseconds > self.error / 2) - int(self.microseconds < -self.error)


@dataclass(frozen=True)
class Shift:
    """By how many microseconds one rank's step has grown. The three parts add up to that."""

    busy: float
    """The growth in the sum of the launches' times."""
    exposed: float
    """The growth in the time that no longer overlaps other work."""
    idle: float


class Scales:
    """Weighs two sides. If one tells less than a capture does, they are weighed in two ways.

    One way prices both by their lines alone, so that its errors cancel. The other takes the full
    price wherever there is one. A sign is None unless both ways give it.
    """

    def __init__(
        self, pairs: Sequence[Pair], pricers: tuple[Pricer, Pricer], world_size: int, exact: bool
    ) -> None:
        """Unless `exact`, the sides count bytes in different ways, and all launches cost alike."""
        self.is_full = exact and not any(_lacks_work(*pair) for pair in pairs)
        self._pairs = pairs if self.is_full else [_filled_in(*pair) for pair in pairs]
        self._world_size, self._machine = world_size, pricers[1].machine
        self.shifts: dict[int, Shift] = {}
        """Each rank's shift by the first way of pricing, once the step has been weighed."""
        self.ratios: list[float] = []
        """For each way, the new step's time over the old one's. Empty if other calls count too."""
        graphs = [graph for pair in self._pairs for rank in pair for graph in rank.graphs]
        self._examples = {id(x): graph.examples for graph in graphs for x in graph.launches}
        self._ways: list[tuple[PriceOf, PriceOf]] = [(pricers[0].price, pricers[1].price)]
        if not exact:
            self._ways = [(lambda *_: _ANY_LAUNCH,) * 2]
        elif not self.is_full:
            by_lines, borrowing = _by_lines(pricers[1]), _borrowing(pricers[1], self._pairs)
            self._ways = [(by_lines, by_lines), (borrowing, borrowing)]

    def of_launches(self, old: Sequence[Launch], new: Sequence[Launch]) -> tuple[int | None, float]:
        """The sign of replacing `old` by `new`, and the microseconds that it costs."""
        found = [
            _difference(self._priced(old, before), self._priced(new, after))
            for before, after in self._ways
        ]
        return agreed(x.sign for x in found), found[0].microseconds

    def of_step(self) -> set[int]:
        """1 if the step is slower, -1 if it is faster, and 0 if it is within the error.

        There are several if the two sides do not tell which.
        """
        signs = {self._step_sign(*way) for way in self._ways}
        launches = (x for rank in self._pairs[0] for x in rank.launched())
        # A golden file does not tell which ranks wait for each other.
        is_pipelined = not self.is_full and any(
            x.ops[:1] in (["send"], ["recv_"]) for x in launches
        )
        return signs | {0, 1} if is_pipelined and (signs != {1} or len(self._pairs) > 1) else signs

    def _priced(self, launches: Sequence[Launch], price_of: PriceOf) -> list[tuple[Launch, Price]]:
        return [(x, price_of(x, self._examples.get(id(x), NO_SIZES), NO_SIZES)) for x in launches]

    def _step_sign(self, *price_of: PriceOf) -> int:
        """Compare the step's time.

        If that is level, compare the GPU's time, and then the host's.
        """
        host, machine = fitted()["host"], self._machine
        # A respelling can add a view, which must not decide anything.
        host_ops = [min(x.step.host_ops if x.step else 0 for x in pair) for pair in self._pairs]
        olds, news = (
            [
                served_queue(
                    pair[side], _all_of(pair[side], ops, self.is_full), price_of[side], machine
                )
                for pair, ops in zip(self._pairs, host_ops, strict=True)
            ]
            for side in (0, 1)
        )
        errors = [
            _difference(*([(x.launch, x.price) for x in queue] for queue in pair)).error
            for pair in zip(olds, news, strict=True)
        ]
        on_host = sum(x.host for q in news for x in q) - sum(x.host for q in olds for x in q)
        played = [self._played(queues, host) for queues in (olds, news)]
        self.shifts = self.shifts or {b.rank: _shift(a, b) for a, b in zip(*played, strict=True)}
        was, now = (max(x.microseconds for x in side) for side in played)
        if was and not any(_has_other_calls(rank) for pair in self._pairs for rank in pair):
            self.ratios.append(now / was)
        # Less than half a launch of the host's time, such as an allocation, decides nothing.
        of_host = min(abs(on_host), abs(now - was))
        host_error = max(_HOST_ERROR * of_host, min(host["kernel"], 3 * of_host))
        wall = _Difference(now - was, math.hypot(max(errors), host_error, _NOTICED * was))
        was_alone, now_alone = (
            sum(x.microseconds for x in self._played([*map(_at_once, side)], host))
            for side in (olds, news)
        )
        gpu = _Difference(now_alone - was_alone, sum(errors) + NOISE)
        outweighs = abs(gpu.microseconds) > abs(wall.microseconds) * len(olds)
        # The host's times vary among machines, so a gain there must be the larger share.
        outweighs |= gpu.microseconds * was > max(0, -wall.microseconds) * was_alone
        if gpu.sign == -wall.sign and outweighs and wall.microseconds < _CLEARLY_SLOWER * was:
            # The host hides the GPU's change here, but would not in a larger step.
            return max(0, gpu.sign)
        is_gpu_level = abs(gpu.microseconds) <= host["gap"] or gpu.microseconds * on_host > 0
        by_host = _Difference(on_host, 0.9 * host["kernel"]).sign * is_gpu_level
        return wall.sign or gpu.sign or by_host

    def _played(self, queues: Sequence[list[Queued]], host: Mapping[str, float]) -> list[Timeline]:
        ranks = {new.rank: queue for (_, new), queue in zip(self._pairs, queues, strict=True)}
        return play(ranks, host, self._world_size)


def _has_other_calls(rank: RankPlan) -> bool:
    return not rank.step or len(_all_of(rank, 0, True).order) > len(rank.step.order)


def _shift(old: Timeline, new: Timeline) -> Shift:
    busy, idle = (
        new.busy_microseconds - old.busy_microseconds,
        new.parts()[IDLE] - old.parts()[IDLE],
    )
    return Shift(busy, new.microseconds - old.microseconds - busy - idle, idle)


def agreed(signs: Iterable[int]) -> int | None:
    return found.pop() if len(found := set(signs)) == 1 else None


def _difference(
    old: Iterable[tuple[Launch, Price]], new: Iterable[tuple[Launch, Price]]
) -> _Difference:
    """The change in time and its error.

    The errors of launches with the same ops and size cancel, and the others are independent.
    """
    totals: dict[Hashable, list[float]] = {}
    for side, priced in enumerate((old, new)):
        for launch, price in priced:
            total = totals.setdefault((launch.kind, launch.size, *launch.ops), [0, 0, 0])
            total[side] += price.microseconds
            total[2] = max(total[2], price.error)
    changed = [x for x in totals.values() if not math.isclose(x[0], x[1])]
    errors = (error * abs(now - was) + NOISE * min(was, now) for was, now, error in changed)
    return _Difference(sum(now - was for was, now, _ in changed), math.hypot(*errors))


def _at_once(queue: Sequence[Queued]) -> list[Queued]:
    """The queue as an infinitely fast host would issue it."""
    return [Queued(x.launch, x.price, x.stream, 0, x.is_replayed, x.waits) for x in queue]


def _lacks_work(*ranks: RankPlan) -> bool:
    """Whether a rank is from a golden file or an older release, or alone lacks estimates."""
    has_work = {any(x.work for x in rank.launches()) for rank in ranks if any(rank.launches())}
    is_generated = all(any(x.is_kernel for x in rank.launches()) for rank in ranks)
    return not all(x.step and x.step.found_by for x in ranks) or (
        is_generated and len(has_work) > 1
    )


def _filled_in(old: RankPlan, new: RankPlan) -> Pair:
    """Fill `old` in from `new` with what no golden file holds."""
    examples = {letter: size for graph in new.graphs for letter, size in graph.examples.items()}
    news = [graph for graph in new.graphs if not graph.is_outside_steps]

    def filled(at: int, graph: Graph) -> Graph:
        if len(news) != len(old.graphs):
            arguments = sum(x.arguments for x in news) // len(old.graphs)
            return replace(graph, examples=graph.examples or examples, arguments=arguments)
        copied = news[at].copied_bytes * bool(graph.cuda_graphs)
        sizes = graph.examples or news[at].examples or examples
        return replace(graph, examples=sizes, arguments=news[at].arguments, copied_bytes=copied)

    step = (
        old.step
        and new.step
        and replace(
            old.step, host_ops=new.step.host_ops, serving=old.step.serving or new.step.serving
        )
    )
    return replace(old, graphs=[filled(*x) for x in enumerate(old.graphs)], step=step), new


def _by_lines(pricer: Pricer) -> PriceOf:
    def price_of(launch: Launch, examples: Mapping[str, int], _: Mapping[str, int]) -> Price:
        line = replace(launch, code="", name="", work=None, microseconds=None, computes=[])
        line.computes_addresses = False
        return pricer.price(line, examples)

    return price_of


def _borrowing(pricer: Pricer, pairs: Sequence[Pair]) -> PriceOf:
    """A pricing in which a launch borrows the price of a fuller one with the same outline line."""
    fullest: dict[str, Launch] = {}
    for rank in (rank for pair in pairs for rank in pair):
        for launch in (*rank.launches(), *(rank.step.eager_launches() if rank.step else ())):
            if launch.work or launch.code or launch.source:
                fullest[launch_line(launch)] = launch
    return lambda x, examples, _: pricer.price(fullest.get(launch_line(x), x), examples)


def _all_of(rank: RankPlan, host_ops: int, has_waits: bool) -> Step:
    """The step, followed by what only other calls run. An older plan's graphs count as one."""
    events = [*_events(rank, has_waits)]
    ran = {event.graph for event in events}
    graphs = (at for at, x in enumerate(rank.graphs) if at not in ran and not x.is_outside_steps)
    events += (Event(graph=at) for at in graphs if rank.step)
    events += map(Event, rank.step.further if rank.step else ())
    step = Step.of(events)
    step.serving = rank.step.serving if rank.step else None
    step.host_ops, step.waits = host_ops, rank.step.waits if rank.step and has_waits else []
    return step


def _events(rank: RankPlan, has_waits: bool) -> Iterator[Event]:
    if rank.step and has_waits:
        yield from rank.step.in_order()
    elif rank.step:  # A launch that overlaps nothing might as well be on the default stream.
        for x in rank.step.in_order():
            yield Event(x.launch, x.graph, x.stream * x.overlapped)
    else:
        for at, graph in enumerate(rank.graphs):
            yield from [Event(graph=at)] * min(graph.times, 1 << 12)
        for work in rank.eager or ():
            yield from [Event(work.as_launch())] * min(max(1, work.times), 1 << 12)
