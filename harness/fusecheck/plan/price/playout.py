"""Playing a step out: the host issues launches, and each starts when its stream allows.

The step is played twice, and the second time counts. So the host may run ahead of the GPU from
one step into the next, as it does in a loop.
"""

import bisect
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..launch import PAGEABLE, SYNCS
from .host import Constants
from .launches import COMMUNICATION, COPIES
from .queue import Queued
from .timeline import Span, Timeline

_SMS_OF_A_COLLECTIVE = 0.12
"""NCCL's usual 16 channels each hold an SM. What that costs other kernels is not measured."""
_TWO_WAVES, _SHARE_HELD = 100.0, 0.9
"""Little runs beside a collective's first microseconds. This is not measured either.

Its blocks wait for one wave of a matmul to leave their SMs, and that matmul needs one wave more.
"""
_STAGED_BYTES = 1 << 17
"""The driver takes a smaller pageable copy into a buffer of its own, and returns at once."""
Sent = dict[tuple[int, int], list[float]]
"""For a sender and a receiver, when each message could leave."""


@dataclass
class _Stream:
    resource: str
    starts: list[float] = field(default_factory=list)
    ends: list[float] = field(default_factory=list)
    busy: list[float] = field(default_factory=lambda: [0.0])
    """The stream's total busy time before each launch, and after the last."""

    def add(self, start: float, end: float) -> None:
        self.starts.append(start)
        self.ends.append(end)
        self.busy.append(self.busy[-1] + end - start)

    def busy_until(self, time: float) -> float:
        begun = bisect.bisect(self.starts, time)
        return self.busy[begun] - (max(0, self.ends[begun - 1] - time) if begun else 0)

    def end_of(self, start: float, time: float) -> float:
        """When work of length `time` ends, if it runs only in the gaps between these launches."""
        for at in range(bisect.bisect(self.ends, start), len(self.ends)):
            if self.starts[at] >= start + time:
                break
            start, time = self.ends[at], time - max(0, self.starts[at] - start)
        return start + time


class _Rank:
    def __init__(
        self, rank: int, shift: int, queue: Sequence[Queued], constants: Constants, sent: Sent
    ) -> None:
        """`shift` is this rank's distance from the rank whose queue it borrows."""
        self._rank, self._shift, self._queue = rank, shift, queue
        self._constants, self._sent = constants, sent
        self._host, self._free = 0.0, dict[Hashable, float]()
        self._streams: dict[tuple[Hashable, str], _Stream] = {}
        self._received: dict[int, int] = {}
        self._expected: dict[int, tuple[int, int]] = {}
        """For each receive that nothing has waited for yet, its sender and its message's number."""
        self.is_forsaken = False
        """True if the rank waits for a message that nobody will send."""

    def play(self) -> Iterator[None]:
        """Play the step, yielding whenever it needs a message that has not been sent yet."""
        ends = []
        for _ in range(2):
            self._spans: list[Span] = []
            began = self._host
            for queued in self._queue:
                for at in queued.waits:
                    if at in self._expected:
                        yield from self._receive(at)
                self._issue(queued)
            for at in [*self._expected]:
                yield from self._receive(at)
            ends.append((self._host, max((span.end for span in self._spans), default=0)))
        period = max(second - first for first, second in zip(*ends, strict=True))
        for span in self._spans:
            span.issued, span.start, span.end = (
                x - began for x in (span.issued, span.start, span.end)
            )
        self.timeline = Timeline(self._rank, self._spans, period, sum(x.host for x in self._queue))

    def _issue(self, queued: Queued) -> None:
        launch, price, stream = queued.launch, queued.price, queued.stream
        self._host += queued.host
        ready = self._free.get(stream, 0)
        if launch.ops == ["synchronize"]:
            ready = max(self._free.values(), default=0)
        for at in queued.waits:
            ready = max(ready, self._spans[at].end)
        gap = self._constants["replayed gap" if queued.is_replayed else "gap"]
        start = max(self._host, ready + gap * bool(price.microseconds))
        end = self._free[stream] = self._occupy(queued, start)
        self._spans.append(Span(launch, price, stream, self._host, start, end, queued.graph))
        if launch.peer is not None:
            self._exchange(launch.ops[0], launch.peer + self._shift, start)
        is_staged = PAGEABLE in launch.traits and launch.bytes > _STAGED_BYTES
        if SYNCS in launch.traits or is_staged:
            self._host = end + self._constants["sync"]

    def _occupy(self, queued: Queued, start: float) -> float:
        """When a launch ends. If two share the SMs or a link, the later one pays for both."""
        part, time = queued.price.part, queued.price.microseconds
        resource = part if part in (COMMUNICATION, COPIES) else "SMs"
        if queued.launch.peer is not None or part == COPIES:
            return start + time
        if part == COMMUNICATION:
            held = _SHARE_HELD * min(time, _TWO_WAVES)
            start, time = self._share(queued.stream, "SMs", start, held), time - held
        return self._share(queued.stream, resource, start, time)

    def _share(self, stream: Hashable, resource: str, start: float, time: float) -> float:
        if not (own := self._streams.get((stream, resource))):
            own = self._streams[stream, resource] = _Stream(resource)
        end = start + time
        for other in self._streams.values():
            if other is own or not other.ends or other.ends[-1] <= start:
                continue
            if other.resource == resource:
                end = other.end_of(start, end - start)
            else:
                end += _SMS_OF_A_COLLECTIVE * (other.busy_until(end) - other.busy_until(start))
        own.add(start, end)
        return end

    def _exchange(self, op: str, peer: int, start: float) -> None:
        if "send" in op:
            self._sent.setdefault((self._rank, peer), []).append(start)
        else:
            self._received[peer] = self._received.get(peer, 0) + 1
            self._expected[len(self._spans) - 1] = peer, self._received[peer] - 1

    def _receive(self, at: int) -> Iterator[None]:
        (peer, number), span = self._expected.pop(at), self._spans[at]
        sent = self._sent.setdefault((peer, self._rank), [])
        while len(sent) <= number and not self.is_forsaken:
            yield
        self.is_forsaken = False
        if len(sent) > number and (late := sent[number] - span.start) > 0:
            span.start, span.end = span.start + late, span.end + late
            self._free[span.stream] = max(self._free[span.stream], span.end)


def play(
    queues: Mapping[int, Sequence[Queued]], constants: Constants, world_size: int = 0
) -> list[Timeline]:
    """A timeline for each queue. Ranks that send to each other are played side by side."""
    sent: Sent = {}
    ranks = {
        rank: _Rank(rank, rank - like, queues[like], constants, sent)
        for rank, like in _with_peers(queues, world_size).items()
    }
    playing = {rank: each.play() for rank, each in ranks.items()}
    while playing:
        progress = len(playing), sum(map(len, sent.values()))
        for rank in [*playing]:
            if next(playing[rank], True):
                del playing[rank]
        if progress == (len(playing), sum(map(len, sent.values()))):
            ranks[min(playing)].is_forsaken = True
    return [ranks[rank].timeline for rank in queues]


def _with_peers(queues: Mapping[int, Sequence[Queued]], world_size: int) -> dict[int, int]:
    """For each rank to play, the nearest captured one that exchanges the same messages."""
    offsets = {
        rank: {x.launch.peer - rank for x in queue if x.launch.peer is not None}
        for rank, queue in queues.items()
    }
    likes, open_ranks = {rank: rank for rank in queues}, list(queues)
    for rank in open_ranks:
        for peer in sorted({rank + offset for offset in offsets[likes[rank]]} - likes.keys()):
            fitting = [
                other
                for other, reach in offsets.items()
                if rank - peer in reach and all(0 <= peer + x < world_size for x in reach)
            ]
            if fitting:
                likes[peer] = min(fitting, key=lambda x: (-len(offsets[x]), abs(x - peer)))
                open_ranks.append(peer)
    return likes
