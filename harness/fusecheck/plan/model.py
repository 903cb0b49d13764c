"""The parts of a Plan: ranks, graphs, launches and misses."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from . import filecheck

KERNEL_KINDS = ("pointwise", "reduction", "mix_order", "combo", "template", "cpp")
CALL_KINDS = ("extern", "collective")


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

    @property
    def is_kernel(self) -> bool:
        return self.kind in KERNEL_KINDS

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

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(access.source for access in self.accesses if access.source))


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

    def totals(self, per_step: bool = True) -> Totals:
        """Each graph counts as often as it ran in a step, or else once."""
        counted = [(x, g.times if per_step else 1) for g in self.graphs for x in g.launches]
        return Totals(
            launches=sum(times for _, times in counted),
            kernels=sum(times for launch, times in counted if launch.is_kernel),
            bytes=sum(times * launch.bytes for launch, times in counted if launch.is_kernel),
        )

    def launches(self, phase: str | None = None) -> Iterator[Launch]:
        for graph in self.graphs:
            if phase in (None, graph.phase):
                yield from graph.launches
