"""A workload's calls as steps, and the one that stands for them."""

import dataclasses
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import zip_longest

from ...capture.recorder import Recorder
from ...capture.step.assembly import step_of
from ...capture.step.runtime import watch_runtime, watch_triton
from ...capture.tracing import follow_traces
from ...common.patches import Patches
from ...plan import Eager, RankPlan
from ...plan.model import Collective
from ...plan.outline import beyond
from ...plan.step import Step, fullest_memory
from ...workload import Case
from ..outcome import Done


@dataclasses.dataclass(frozen=True)
class Driver(Case):
    """A case that compiles for itself, as an engine does. Its `fn` takes the `CallSteps`."""

    complete: Callable[[RankPlan], None] = dataclasses.field(kw_only=True)
    """Adds to the plan what only the engine knows."""


class CallSteps:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self.watch, self.graphs = recorder, recorder.watch, recorder.graphs
        self._steps: list[Step] = []
        self._calls: list[list[int]] = []
        self._totals: list[list[Eager] | None] = []
        self._collectives: list[Collective] = []
        self._is_driven = False

    @contextmanager
    def watching(self, compiles: bool) -> Iterator[None]:
        with Patches() as patches:
            follow_traces(patches, self._recorder.watch, compiles)
            watch_runtime(patches, self._recorder.watch)
            if "triton" in sys.modules:
                watch_triton(patches, self._recorder.watch)
            yield

    def drive(self, driver: Driver) -> None:
        self._is_driven = True
        with self.watch.pushed():
            driver.fn(self)

    def end_call(self, counts: bool) -> Step:
        """A call that only warms up does not count."""
        tape, calls = self.watch.tape, self._recorder.take_calls()
        works, collectives = self.watch.totals.take()
        if counts or not self._is_driven:  # An engine's first rank takes further steps alone.
            self._collectives += collectives
        tape.begin_launch()
        step = step_of(tape, tape.first, tape.position, "call")
        if counts:
            # A graph that a CUDA graph replays is not called.
            runs = Counter(event.graph for event in step.in_order())
            self._calls.append([max(times, runs[at]) for at, times in enumerate(calls)])
            self._steps.append(step)
            self._totals.append(works)
        tape.drop_until(tape.position)
        return step

    def fingerprinted(self, done: Done) -> Done:
        fingerprint = self._recorder.watch.tape.fingerprint
        done.fingerprint = fingerprint.value
        done.graph_runs = fingerprint.runs_if_comparable(done.plan.graphs)
        return done

    def rank_plan(self, rank: int) -> RankPlan:
        plan = self._recorder.rank_plan(rank)
        # A graph may serve only some of the calls.
        for graph, runs in zip(plan.graphs, zip_longest(*self._calls, fillvalue=0), strict=True):
            graph.calls = max(runs)
        plan.eager, plan.collectives = _most_in_a_step(self._totals), self._collectives
        plan.step = longest = max(self._steps, key=lambda step: len(step.order))
        longest.further = beyond(longest.eager_launches(), map(Step.eager_launches, self._steps))
        longest.memory = fullest_memory(self._steps)
        return plan


def _most_in_a_step(steps: list[list[Eager] | None]) -> list[Eager] | None:
    most: dict[str, Eager] = {}
    for work in (work for works in steps for work in works or ()):
        key = repr(dataclasses.replace(work, times=0, bytes=0, after=0))
        most[key] = max(most.get(key, work), work, key=lambda x: (x.times, x.bytes))
    return None if None in steps else list(most.values())
