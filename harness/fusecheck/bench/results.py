"""What a benchmark measured, as plain data."""

import dataclasses
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

FORMAT = 1


@dataclass
class KernelTime:
    """One of a replay's kernels, as the profiler saw it."""

    name: str
    microseconds: float
    launch: str | None = None
    """For a generated kernel: its kind, loops and ops."""
    estimate: float | None = None
    work: dict[str, Any] | None = None


@dataclass
class Timing:
    """In microseconds: the median, and the quartiles around it."""

    median: float
    low: float
    high: float
    kernels: int | None = None
    """Generated kernels, for what Inductor compiled."""
    compile_seconds: float | None = None
    """For the forward and the backward together, with empty caches."""
    code: str | None = None
    """A digest of the launches. Contenders that share it differ only by noise and autotuning."""
    profile: list[KernelTime] = field(default_factory=list)
    peak_bytes: int | None = None
    """The most that any of its graphs holds at once, from the Plan."""
    step_peak_bytes: int | None = None
    """The most that the forward and the backward hold at once, from the allocator."""

    @property
    def generated(self) -> float:
        """The microseconds in generated kernels."""
        return sum(x.microseconds for x in self.profile if x.name.startswith("triton"))

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(round(median, 2), round(low, 2), round(high, 2))


@dataclass
class Row:
    workload: str
    params: dict[str, Any]
    phase: str
    """`forward` or `backward`."""
    bytes: int = 0
    """What the copy moves: half is read and half is written."""
    timings: dict[str, Timing] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    """Why a contender was not timed."""

    @property
    def label(self) -> str:
        params = (f"{name}={value}" for name, value in self.params.items())
        return " ".join([self.workload, *params, *["backward"] * (self.phase == "backward")])

    def ratio(self, contender: str, to: str) -> float | None:
        if contender not in self.timings or to not in self.timings:
            return None
        return self.timings[contender].median / self.timings[to].median


@dataclass
class Report:
    device: str
    torch: str
    repeats: int
    rows: list[Row]

    @property
    def contenders(self) -> list[str]:
        names = dict.fromkeys(name for row in self.rows for name in (*row.timings, *row.problems))
        return sorted(names, key=lambda name: name == "copy")

    @property
    def failed(self) -> bool:
        """Whether the fixed scheduler, whose speed is the point, could not be timed somewhere."""
        return any("fixed" not in row.timings for row in self.rows)

    def speedup(self, over: str) -> float | None:
        """The geometric mean of how many times as fast the fixed scheduler is."""
        ratios = [ratio for row in self.rows if (ratio := row.ratio(over, "fixed"))]
        return statistics.geometric_mean(ratios) if ratios else None

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **dataclasses.asdict(self)}
