"""The parts of a Plan: ranks, graphs and misses."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from .launch import NO_KERNEL, Launch
from .step import Step

_NO_DETAILS: dict[str, Any] = {"passes": 1, "untouched_bytes": 0}
_NO_DETAILS |= dict.fromkeys(("dtypes", "reduce_op", "wait"))


@dataclass
class Op:
    """One operation of a graph."""

    names: list[str]
    """Its name, then others that it answers to: `clamp`, `clamp_min`."""
    inputs: list[int]
    """The ops whose results it uses, as earlier positions in `Graph.dataflow`."""
    source: str | None = None
    """The user's line, as `file:line: text`."""
    callers: list[int] = field(default_factory=list, repr=False)
    """The lines that led to it, as positions in `Graph.callers`. The innermost is first."""
    dtype: str = ""
    """The dtype of the op's result."""


@dataclass
class Access:
    """How one launch reads or writes the buffer of a miss."""

    launch: int
    mode: str
    """`read` or `write`."""
    index: str | None
    """The element that a loop step touches. None for a call, which takes the whole tensor."""
    ranges: dict[str, str]
    source: str | None
    op: int | None = None
    """The last op of the loop in which it happens, as a position in `Graph.dataflow`."""


@dataclass
class Missed:
    """Why a producer and a consumer, or the readers of one buffer, are different launches."""

    category: str
    reason: str
    bytes: int
    """The memory traffic that fusing would save."""
    fixable: bool
    shared: bool
    """True for the readers of one buffer, False for a producer and a consumer."""
    launches: list[int]
    """Positions in `Graph.launches`: the producer and the consumer, or all readers."""
    buffer: str
    accesses: list[Access]
    microseconds: float | None = None
    """An estimate of the time that fusing would save, the launch included."""

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(access.source for access in self.accesses if access.source))


@dataclass
class Eager:
    """The calls of one op, from one line, that ran outside the compiled graphs."""

    op: str
    kind: str = "eager"
    """`eager` or `collective`."""
    times: int = 1
    bytes: int = 0
    """The bytes of all the calls' arguments and results."""
    dtypes: list[str] = field(default_factory=list)
    group: list[int] | None = None
    reduce_op: str | None = None
    source: str | None = None
    reason: str = ""
    place: str = "inside"
    """`inside` a compiled function, else `between` a step's graphs, else `outside`."""
    after: int = -1
    """The graph that last ran before the first call, as a position in `RankPlan.graphs`."""

    def as_launch(self) -> Launch:
        """One of its calls, at their mean size."""
        moved = self.bytes // max(1, self.times)
        return Launch(self.kind, [self.op], moved, group=self.group, dtypes=self.dtypes)


@dataclass
class Collective:
    """One start of a collective, in a graph or in eager."""

    signature: str
    """What all members must agree on: `all_reduce (sum) of 512 elements`."""
    group: list[int]
    in_flight: int | None = 0
    """How many more the rank starts before it waits for this one. None if that is not known."""


@dataclass
class LiveBuffers:
    """Buffers from one line that are alive at a graph's peak."""

    names: list[str]
    bytes: int
    source: str | None


@dataclass
class Graph:
    phase: str
    launches: list[Launch]
    allocations: int
    peak_bytes: int
    recompiled: bool = False
    code: str = field(default="", repr=False)
    dataflow: list[Op] = field(default_factory=list, repr=False)
    missed: list[Missed] = field(default_factory=list, repr=False)
    calls: int | None = None
    """How often it ran in a step. None where that is not known, as in a log."""
    at_peak: list[LiveBuffers] = field(default_factory=list, repr=False)
    """The buffers that are alive at the peak, the largest first."""
    cuda_graphs: int = 0
    """In how many pieces CUDA graphs take it."""
    not_in_cuda_graphs: str = ""
    """Why CUDA graphs leave out all or part of the graph, if they were asked for."""
    guards: list[str] = field(default_factory=list)
    """What its dynamic sizes must satisfy, such as `n%64 == 0`."""
    is_outside_steps: bool = False
    """True if it ran only in a program's set-up or evaluation."""
    last_calls: int | None = None
    """Its runs since the last optimiser step but one, evaluation included, or in the whole run."""
    examples: dict[str, int] = field(default_factory=dict)
    """The value of each dynamic size's letter, as the graph was compiled."""
    arguments: int = 0
    """How many arguments the graph takes. The host checks each before every run."""
    copied_bytes: int = 0
    """The input bytes that CUDA graphs copy before a replay, since their addresses may change."""
    tokens: list[int] = field(default_factory=list)
    """The least and the most tokens of a step that a server has compiled it for."""
    is_other_side: bool = False
    """True if it branches on its tokens, and this is not the side that it was compiled on."""
    callers: list[str] = field(default_factory=list, repr=False)
    listing: str = field(default="", repr=False, compare=False)
    """A packed `Listing` of its ops, if it has a fixable miss."""

    def __post_init__(self) -> None:
        if self.times < 0:
            raise ValueError(f"a graph's calls cannot be {self.calls}")

    @property
    def times(self) -> int:
        """How often it counts in a step's totals."""
        return 1 if self.calls is None else self.calls

    @property
    def kernels(self) -> list[Launch]:
        return [launch for launch in self.launches if launch.is_kernel]

    def overlapped(self, position: int) -> list[Launch]:
        """The launches that compute between a collective's start and its wait."""
        later = self.launches[position + 1 : self.launches[position].wait or 0]
        return [launch for launch in later if launch.kind != "collective" or launch.is_matmul]


@dataclass(frozen=True)
class Totals:
    """The launches of a step's graphs, and the whole step's time and memory where known."""

    launches: int
    kernels: int
    bytes: int
    """The kernels' memory traffic."""
    peak_bytes: int | None = None
    reserved_bytes: int | None = None
    fits: bool | None = None
    microseconds: float | None = None
    """From the step's start to its end, on the slowest rank."""
    busy_microseconds: float | None = None
    """The sum of that rank's launches, which is what a profiler adds up."""


@dataclass
class Server:
    """What one rank of an inference server tells beside its step."""

    engine: str
    """The engine's name and version: `vllm 0.11.2`."""
    passes: dict[str, int]
    """How often each of the engine's own passes matched, in all graphs."""
    kv_cache_bytes: int
    """The memory left after the whole model and its largest batch. Below 0 if they do not fit."""
    kv_cache_tokens: int
    batches: list[Step] = field(repr=False)
    """Decode steps of more and more requests."""
    other_sides: list[Graph] = field(default_factory=list, repr=False)
    """The sides of branching graphs that only `batches` run, numbered after the rank's graphs."""


@dataclass
class Incident:
    """A graph break or a guard that failed, at one line."""

    reason: str
    source: str | None


@dataclass
class Settings:
    """What a rank's graphs were compiled under."""

    options: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, str] = field(default_factory=dict)
    """The values and the defaults of Inductor's options, where the two differ."""
    passes: list[str] = field(default_factory=list)
    """The user's own graph passes."""
    fixes: list[str] = field(default_factory=list)
    fixes_that_acted: list[str] = field(default_factory=list)


@dataclass
class RankPlan:
    rank: int
    graphs: list[Graph]
    graph_breaks: list[str] = field(default_factory=list)
    recompiles: list[str] = field(default_factory=list)
    """The guard that failed, for each recompile."""
    compiled_peak_bytes: int | None = None
    """The most memory that the compiled calls held at once, arguments aside."""
    eager_peak_bytes: int | None = None
    steps: int = 0
    """The optimiser steps that a program made."""
    invented: list[str] = field(default_factory=list)
    """The lines of a program that read a value from a described GPU, as `file:line: text`."""
    skipped_frames: int = 0
    """How many of `graph_breaks` made Dynamo give up a whole frame."""
    eager: list[Eager] | None = field(default=None, repr=False)
    """Totals of what ran outside the graphs in the last step. None where that was not seen."""
    collectives: list[Collective] = field(default_factory=list, repr=False)
    """The collectives, in the order in which the rank started them."""
    counts_whole_run: bool = False
    """True for a program without optimiser steps, whose counts follow the length of its run."""
    step: Step | None = field(default=None, repr=False)
    """The whole step. It is None in a log, and in a plan of format 1 or 2."""
    server: Server | None = None
    breaks: list[Incident] = field(default_factory=list, repr=False)
    failed_guards: list[Incident] = field(default_factory=list, repr=False)
    """Where `graph_breaks` and `recompiles` have happened."""
    settings: Settings | None = field(default=None, repr=False)

    @property
    def has_details(self) -> bool:
        """Whether it has what Plan format 2 and golden format 4 add."""
        is_told = self.eager is not None or self.step is not None
        return is_told or any(x.dtypes is not None for x in self.launches())

    @property
    def eager_between_graphs(self) -> list[Eager]:
        return [work for work in self.eager or () if work.place != "outside"]

    def launched(self) -> Iterator[Launch]:
        """Every launch of the step in its order, inside the graphs or not."""
        for event in self.step.in_order() if self.step else ():
            if event.launch:
                yield event.launch
            elif event.graph is not None:
                yield from (
                    x for x in self.graphs[event.graph].launches if NO_KERNEL not in x.traits
                )

    def without_step(self) -> "RankPlan":
        """A copy with only what golden format 4 and Plan format 2 hold."""
        if self.step is None:
            return self

        def plain(graph: Graph) -> Graph:
            return replace(
                graph,
                launches=[launch.without_arguments() for launch in graph.launches],
                calls=graph.calls if graph.last_calls is None else graph.last_calls,
                cuda_graphs=0,
                not_in_cuda_graphs="",
                guards=[],
                tokens=[],
                is_outside_steps=False,
            )

        return replace(self, graphs=[*map(plain, self.graphs)], step=None)

    def without_details(self) -> "RankPlan":
        """A copy with only what golden format 3 and Plan format 1 hold."""

        def plain(x: Launch) -> Launch:
            return replace(x, bytes=x.bytes + x.untouched_bytes, **_NO_DETAILS, access=[])

        rank = self.without_step()
        return replace(
            rank,
            graphs=[replace(g, launches=[*map(plain, g.launches)]) for g in rank.graphs],
            graph_breaks=self.graph_breaks[: len(self.graph_breaks) - self.skipped_frames],
            skipped_frames=0,
            eager=None,
        )

    def totals(self, per_step: bool = True) -> Totals:
        """The totals. With `per_step` each graph counts as often as it ran, and otherwise once."""
        counted = [(x, g.times if per_step else 1) for g in self.graphs for x in g.launches]
        return Totals(
            launches=sum(times for _, times in counted),
            kernels=sum(times for launch, times in counted if launch.is_kernel),
            bytes=sum(times * launch.bytes for launch, times in counted if launch.is_kernel),
        )

    def microseconds(self, per_step: bool = True) -> float | None:
        """The estimated time in generated kernels. None if one of them has no estimate."""
        counted = [(x, g.times if per_step else 1) for g in self.graphs for x in g.launches]
        if any(x.is_kernel and x.kind != "template" and x.microseconds is None for x, _ in counted):
            return None
        return sum(times * (launch.microseconds or 0) for launch, times in counted)

    def launches(self, phase: str | None = None) -> Iterator[Launch]:
        for graph in self.graphs:
            if phase in (None, graph.phase):
                yield from graph.launches
