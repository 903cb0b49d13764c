"""The geometry of steps' timelines and memory curves, which share one axis of time."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from ..common.text import count, duration, listed, megabytes
from ..plan import Plan, RankPlan
from ..plan.launch import NO_KERNEL
from ..plan.price.timeline import Span, Timeline

WIDTH, HEIGHT = 1200, 110
"""Of the area that is drawn on, and of a memory curve."""
_NARROWEST, _LANES, _TICKS = 1.5, 6, 8


@dataclass
class Block:
    """One launch, or several neighbours that are too short to be told apart."""

    x: float
    width: float
    parts: dict[str, float] = field(default_factory=dict)
    ops: Counter[str] = field(default_factory=Counter)

    @property
    def part(self) -> str:
        return max(self.parts, key=self.parts.__getitem__)

    @property
    def title(self) -> str:
        launches = f"{count(self.ops.total(), 'launch', 'launches')}: " * (self.ops.total() > 1)
        return f"{duration(sum(self.parts.values()))}, {launches}{listed(self.ops, 3)}"


@dataclass
class Track:
    name: str
    microseconds: float
    end: float
    lanes: dict[str, list[Block]]
    changed: list[Block]
    curve: str = ""
    """The points of a polyline."""
    peak: int = 0


@dataclass
class Chart:
    tracks: list[Track]
    ticks: list[tuple[float, str]]
    levels: list[tuple[float, str]]
    parts: list[str]


def chart_of(plans: dict[str, Plan], changed: Collection[int] = ()) -> Chart | None:
    """`changed` holds the ids of launches to mark. None unless each plan has a timeline."""
    timelines = {name: x for name, plan in plans.items() if (x := plan.timeline) and x.spans}
    longest = max((max(x.microseconds, _length(x)) for x in timelines.values()), default=0)
    if len(timelines) < len(plans) or not longest:
        return None
    scale, tracks, curves = WIDTH / longest, [], []
    for name, timeline in timelines.items():
        origin = min(span.start for span in timeline.spans)
        lanes = {lane: _blocks(spans, origin, scale) for lane, spans in _lanes(timeline).items()}
        marked = _blocks([x for x in timeline.spans if id(x.launch) in changed], origin, scale)
        whose = f", rank {timeline.rank}" * (len(plans[name].ranks) > 1)
        end = timeline.microseconds * scale
        tracks.append(Track(name + whose, timeline.microseconds, end, lanes, marked))
        curves.append([((time - origin) * scale, size) for time, size in _curve(plans[name])])
    highest = max((size for curve in curves for _, size in curve), default=0)
    for track, curve in zip(tracks, curves, strict=True):
        if curve and highest:
            track.peak, track.curve = (
                max(size for _, size in curve),
                _steps(curve, track.end, highest),
            )
    levels = [(HEIGHT * (1 - x / highest), megabytes(int(x))) for x in _round(highest, 4)]
    parts = dict.fromkeys(x.price.part for each in timelines.values() for x in each.spans)
    return Chart(
        tracks, [(x * scale, duration(x)) for x in _round(longest, _TICKS)], levels, [*parts]
    )


def _length(timeline: Timeline) -> float:
    return max(x.end for x in timeline.spans) - min(x.start for x in timeline.spans)


def _round(highest: float, most: int) -> list[float]:
    """An axis's ticks: at most `most` steps from 0, of 1, 2 or 5 times a power of ten."""
    if highest <= 0:
        return []
    power = 10 ** math.floor(math.log10(highest / most))
    step = next(x * power for x in (1, 2, 5, 10) if x * power * most >= highest)
    return [at * step for at in range(int(highest / step) + 1)]


def _lanes(timeline: Timeline) -> dict[str, list[Span]]:
    names: dict[Hashable, str] = {}
    lanes: dict[str, list[Span]] = {}
    for span in timeline.spans:
        own = f"stream {span.stream}" if isinstance(span.stream, int) else str(span.stream)
        name = names.setdefault(span.stream, own if len(names) < _LANES - 1 else "other streams")
        lanes.setdefault(name, []).append(span)
    return dict(sorted(lanes.items(), key=lambda x: (not x[0].startswith("stream"), x[0])))


def _blocks(spans: Sequence[Span], origin: float, scale: float) -> list[Block]:
    blocks: list[Block] = []
    for span in sorted(spans, key=lambda x: x.start):
        x, end = (span.start - origin) * scale, (span.end - origin) * scale
        if not blocks or end - blocks[-1].x > 2 * _NARROWEST or x - blocks[-1].x > _NARROWEST:
            blocks.append(Block(x, 0))
        block, part = blocks[-1], span.price.part
        block.width = max(block.width, end - block.x, 0.4)
        block.parts[part] = block.parts.get(part, 0) + span.end - span.start
        block.ops[" ".join(span.launch.ops[:6])] += 1
    return blocks


def _curve(plan: Plan) -> Iterator[tuple[float, int]]:
    """The bytes of the fullest rank, each with the time at which its next launch starts."""
    timelines = {x.rank: x for x in plan.timelines()}
    ranks = [(x, x.step.memory) for x in plan.ranks if x.step and x.step.memory]
    if not ranks or plan.is_profiled:
        return
    rank, memory = max(ranks, key=lambda x: x[1].peak_bytes)
    if not (spans := timelines[rank.rank].spans):
        return
    # Launches on other streams may start earlier, and the curve must not turn back.
    times = [*itertools.accumulate((x.start for x in spans), max), max(x.end for x in spans)]
    starts = [0, *itertools.accumulate(_launches_by_event(rank))]
    for position, within, size in memory.curve:
        at = starts[min(max(0, position), len(starts) - 1)]
        following = starts[min(bisect.bisect(starts, at), len(starts) - 1)]
        yield times[min(at + max(0, within), following, len(spans))], size


def _launches_by_event(rank: RankPlan) -> Iterator[int]:
    lengths = [
        bool(graph.copied_bytes) + sum(NO_KERNEL not in x.traits for x in graph.launches)
        for graph in rank.graphs
    ]
    for event in rank.step.in_order() if rank.step else ():
        yield 1 if event.graph is None else lengths[event.graph]


def _steps(curve: list[tuple[float, int]], end: float, highest: int) -> str:
    corners = (
        f"{min(max(0, x), WIDTH):.1f},{HEIGHT * (1 - size / highest):.1f}"
        for (start, size), (stop, _) in itertools.pairwise([*curve, (max(end, curve[-1][0]), 0)])
        for x in (start, stop)
    )
    return " ".join(corners)
