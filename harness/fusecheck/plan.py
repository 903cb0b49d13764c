"""The Plan: what Inductor generated on each rank, as plain data that needs no torch."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import filecheck
from .assertions import PlanAssertions
from .errors import FusecheckError
from .files import write_atomically
from .outline import outline, rank_groups
from .scheduler.releases import release_name

FORMAT = 1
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


@dataclass(repr=False)
class Plan(PlanAssertions):
    workload: str
    torch: str
    target: str
    device: str
    """The device model, such as `h100` or `cpu`."""
    scheduler: str
    world_size: int
    ranks: list[RankPlan]
    params: dict[str, str] = field(default_factory=dict)
    config: dict[str, str] = field(default_factory=dict)
    matches_eager: bool | None = None
    notes: list[str] = field(default_factory=list)
    code_folder: Path | None = field(default=None, compare=False)
    """Where a failed check writes the output code."""

    @property
    def graphs(self) -> list[Graph]:
        return self.ranks[0].graphs

    @property
    def launches(self) -> list[Launch]:
        return list(self.ranks[0].launches())

    @property
    def kernels(self) -> list[Launch]:
        return [launch for launch in self.launches if launch.is_kernel]

    @property
    def kernel_count(self) -> int:
        return len(self.kernels)

    @property
    def step(self) -> Totals:
        """The first rank's totals for one step."""
        return self.ranks[0].totals()

    @property
    def invented(self) -> list[str]:
        return list(dict.fromkeys(line for rank in self.ranks for line in rank.invented))

    @property
    def missed(self) -> list[Missed]:
        return [miss for graph in self.graphs for miss in graph.missed]

    @property
    def is_imported(self) -> bool:
        """Whether it was read from output code, which tells less than a capture does."""
        return self.target == "imported"

    @property
    def code(self) -> str:
        return "\n".join(graph.code for graph in self.graphs)

    @property
    def ranks_agree(self) -> bool:
        return len(rank_groups(self.ranks)) == 1

    @property
    def release(self) -> str:
        return release_name(self.torch)

    def __str__(self) -> str:
        return outline(self)

    def __repr__(self) -> str:
        return f"<Plan of {self.workload}: {self.kernel_count} kernels, {self.scheduler} scheduler>"

    def to_json(self) -> dict[str, Any]:
        data = dataclasses.asdict(self)
        del data["code_folder"]
        ranks = data.pop("ranks")
        summary = {"ranks_agree": self.ranks_agree, "graphs": ranks[0]["graphs"]}
        return {"format": FORMAT, **data, **summary, "ranks": ranks}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Plan:
        if data["format"] != FORMAT:
            raise ValueError(f"it has format {data['format']!r}, and this fusecheck reads {FORMAT}")
        return _make(cls, data, ranks=[rank_from_json(rank) for rank in data["ranks"]])

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), json.dumps(self.to_json(), indent=1) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        try:
            return cls.from_json(json.loads(Path(path).read_bytes()))
        except KeyError as error:
            raise FusecheckError(f"{path} is not a saved plan: it lacks {error}") from None
        except (OSError, TypeError, ValueError) as error:
            raise FusecheckError(f"cannot read the plan {path}: {error}") from None


def rank_from_json(data: dict[str, Any]) -> RankPlan:
    return _make(RankPlan, data, graphs=[_graph(graph) for graph in data["graphs"]])


def _graph(data: dict[str, Any]) -> Graph:
    return _make(
        Graph,
        data,
        launches=[_make(Launch, launch) for launch in data["launches"]],
        dataflow=[_make(Op, op) for op in data.get("dataflow", ())],
        missed=[
            _make(Missed, miss, accesses=[_make(Access, access) for access in miss["accesses"]])
            for miss in data.get("missed", ())
        ],
    )


_CHECKS: dict[str, Callable[[Any], bool]] = {
    "int": lambda value: type(value) is int,
    "int | None": lambda value: value is None or (type(value) is int and value >= 0),
    "str": lambda value: type(value) is str,
    "bool": lambda value: type(value) is bool,
    "list[int]": lambda value: all(type(item) is int for item in value),
    "list[str]": lambda value: all(type(item) is str for item in value),
}


def _make(cls: Any, data: dict[str, Any], **parts: Any) -> Any:
    known = {item.name: str(item.type) for item in dataclasses.fields(cls) if item.compare}
    for key, declared in known.items():
        if key in data and declared in _CHECKS and not _CHECKS[declared](data[key]):
            raise ValueError(f"a {cls.__name__}'s {key} is {data[key]!r:.60}, not {declared}")
    return cls(**{**{key: data[key] for key in data if key in known}, **parts})
