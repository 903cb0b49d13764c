"""Reading from `golden/` whether a release has a defect. None means that nothing is recorded."""

import json
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from fusecheck import Graph
from fusecheck.common.files import locked, write_atomically
from fusecheck.common.releases import release_of
from fusecheck.common.settings import Settings
from fusecheck.golden.format import Golden
from fusecheck.golden.names import Layout
from fusecheck.golden.reader import ranks_of

ROOT = Path(__file__).resolve().parents[1]
OUTCOMES = ROOT / "golden" / "outcomes.json"
FINE, CRASHES, WRONG = "fine", "fails to compile", "differs from eager"


@dataclass(frozen=True)
class Cost:
    """A defect that shows in a test's golden plan: some graph goes over one of the limits."""

    fix: str
    title: str
    test: str
    """Its id within `suites/`, with `{}` for the scheduler."""
    _: KW_ONLY
    launches: int | None = None
    kernels: int | None = None
    allocations: int | None = None
    peak: int | None = None
    traffic: int | None = None
    passes: int | None = None
    phase: str | None = None
    first_call: str | None = None
    """The op that must be called before any other."""
    overlapped: bool = False
    """Whether every collective must have work beside it."""
    suite: str | None = None
    """The defect's suite, if that is not the test's."""

    def is_present(self, release: str, scheduler: str) -> bool | None:
        file, _, name = self.test.format(scheduler).partition("::")
        path = Layout.of(ROOT, Settings()).path(ROOT / "suites" / file, name, None, "h100")
        plan = Golden.parse(path.read_bytes(), str(path)).plans.get(release)
        if plan is None:
            return None
        graphs = [graph for graph in ranks_of(plan)[0].graphs if self.phase in (None, graph.phase)]
        limits = (
            self.launches,
            self.kernels,
            self.allocations,
            self.peak,
            self.traffic,
            self.passes,
        )
        if self.overlapped:
            return any(x.kind == "collective" and x.wait is None for x in graphs[0].launches)
        if self.first_call:
            return next(x for x in graphs[0].launches if not x.is_kernel).ops != [self.first_call]
        if not graphs or set(limits) == {None}:
            raise ValueError(f"{self.title!r} needs a limit, and a graph in {path} to apply it to")
        return any(
            limit is not None and value > limit
            for graph in graphs
            for value, limit in zip(_measures(graph), limits, strict=True)
        )


def _measures(graph: Graph) -> tuple[int, ...]:
    traffic = sum(launch.bytes for launch in graph.launches)
    passes = max((launch.passes or 1 for launch in graph.launches), default=1)
    counts = len(graph.launches), len(graph.kernels), graph.allocations
    return *counts, graph.peak_bytes, traffic, passes


@dataclass(frozen=True)
class Fault:
    """A crash or a wrong result. No plan shows it, so `test_defects.py` records the outcome."""

    fix: str
    title: str
    suite: str
    workload: str
    """FILE:NAME within `fixtures/`."""
    options: dict[str, Any] = field(default_factory=dict)
    """For `fusion.run`."""
    _: KW_ONLY
    crash: str | None = None
    """What the compiler's message matches. Without it, the code is interpreted and compared."""
    since: str | None = None
    """The first release on which the workload can show it."""

    @property
    def key(self) -> str:
        return f"{self.fix}-{self.workload.partition(':')[2]}"

    @property
    def test(self) -> str:
        return f"test_defects.py::test_outcome[{self.key}-{{}}]"

    def applies_to(self, release: str) -> bool:
        return self.since is None or release_of(release) >= release_of(self.since)

    def outcome(self, release: str, scheduler: str) -> str | None:
        return _outcomes().get(self.key, {}).get(scheduler, {}).get(release)

    def is_present(self, release: str, scheduler: str) -> bool | None:
        outcome = self.outcome(release, scheduler)
        return None if outcome is None else outcome != FINE

    def record(self, release: str, scheduler: str, outcome: str) -> None:
        with locked(OUTCOMES.parent):
            outcomes = _outcomes()
            outcomes.setdefault(self.key, {}).setdefault(scheduler, {})[release] = outcome
            write_atomically(OUTCOMES, json.dumps(outcomes, indent=1, sort_keys=True) + "\n")


def _outcomes() -> dict[str, dict[str, dict[str, str]]]:
    return json.loads(OUTCOMES.read_bytes()) if OUTCOMES.exists() else {}
