"""The parts of a Plan: ranks, graphs, launches and misses."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from . import filecheck

KERNEL_KINDS = ("pointwise", "reduction", "mix_order", "combo", "template", "cpp")
CALL_KINDS = ("extern", "collective")
_MATMUL = re.compile(r"(^|_)((b|add|baddb)?mm|matmul|gemm|linear)(_|$)")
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


@dataclass
class Launch:
    """One generated kernel, or one call to a library or a collective."""

    kind: str
    ops: list[str]
    bytes: int
    size: str = ""
    """A kernel's loops or a call's result, with letters for dynamic sizes: `n//4 x 8192`."""
    name: str = ""
    code: str = field(default="", repr=False)
    computes: list[int] = field(default_factory=list, repr=False)
    """Positions in `Graph.dataflow`."""
    group: list[int] | None = None
    """The ranks that take part in a collective."""
    registers: int | None = None
    """For each thread, if the kernel was compiled with `compile_kernels`."""
    spills: int | None = None
    dtypes: list[str] | None = None
    """Those that it reads, computes in or writes. None in a log, and in a plan of format 1."""
    passes: int = 1
    """How often a reduction goes through its row."""
    access: list[str] = field(default_factory=list)
    """`strided` or `transposed`, where a kernel's large accesses are."""
    reduce_op: str | None = None
    wait: int | None = None
    """For an asynchronous collective, the position of the first launch after its wait."""
    untouched_bytes: int = field(default=0, repr=False)
    """The rest of a buffer whose slice it writes. Older formats count that in `bytes`."""
    microseconds: float | None = None
    """An estimate for a generated GPU kernel. A call has none."""
    work: dict[str, Any] | None = field(default=None, repr=False)
    """What the estimate is made from."""

    @property
    def is_kernel(self) -> bool:
        return self.kind in KERNEL_KINDS

    @property
    def is_matmul(self) -> bool:
        return any(_MATMUL.search(op) for op in self.ops)

    def __str__(self) -> str:
        return f"{self.kind} [{self.size}] {', '.join(self.ops)}"

    def assert_code(self, checks: Any) -> None:
        """Match FileCheck directives against this kernel's source, or this call's line."""
        __tracebackhide__ = True
        if problem := filecheck.mismatch(checks, self.code):
            raise AssertionError(f"in the code of {self}: {problem}")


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
    """Or `collective`."""
    times: int = 1
    bytes: int = 0
    """Of all the calls' arguments and results."""
    dtypes: list[str] = field(default_factory=list)
    group: list[int] | None = None
    reduce_op: str | None = None
    source: str | None = None
    reason: str = ""
    place: str = "inside"
    """`inside` a compiled function, else `between` a step's graphs, else `outside`."""
    after: int = -1
    """The graph that had last run before the first of them, as a position in `RankPlan.graphs`."""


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
    """The largest first."""
    copy_rate: float | None = field(default=None, repr=False)
    """The bytes that a plain kernel moves in a microsecond, by the cost model."""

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
    launches: int
    kernels: int
    bytes: int
    """The kernels' memory traffic."""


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
    """The optimiser steps that a program made. The graphs' `calls` are those of the last."""
    invented: list[str] = field(default_factory=list)
    """The lines of a program that read a value from a described GPU, as `file:line: text`."""
    skipped_frames: int = 0
    """How many of `graph_breaks` made Dynamo give up a whole frame."""
    eager: list[Eager] | None = field(default=None, repr=False)
    """What ran outside the graphs in a step. None where that was not seen."""
    collectives: list[Collective] = field(default_factory=list, repr=False)
    """In the order in which the rank started them."""
    counts_whole_run: bool = False
    """True for a program without optimiser steps, whose counts follow the length of its run."""

    @property
    def has_details(self) -> bool:
        """Whether it has what Plan format 2 and golden format 4 add."""
        return self.eager is not None or any(x.dtypes is not None for x in self.launches())

    @property
    def eager_between_graphs(self) -> list[Eager]:
        return [work for work in self.eager or () if work.place != "outside"]

    def without_details(self) -> "RankPlan":
        """As the older formats hold it."""

        def plain(x: Launch) -> Launch:
            return replace(x, bytes=x.bytes + x.untouched_bytes, **_NO_DETAILS, access=[])

        return replace(
            self,
            graphs=[replace(g, launches=[*map(plain, g.launches)]) for g in self.graphs],
            graph_breaks=self.graph_breaks[: len(self.graph_breaks) - self.skipped_frames],
            skipped_frames=0,
            eager=None,
        )

    def totals(self, per_step: bool = True) -> Totals:
        """Each graph counts as often as it ran in a step, or else once."""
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
