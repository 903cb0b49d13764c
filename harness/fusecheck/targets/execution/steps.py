"""A workload's calls as steps, and the one that stands for them."""

import dataclasses
import sys
from collections.abc import Iterator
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
from ..outcome import Done


class CallSteps:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._steps: list[Step] = []
        self._calls: list[list[int]] = []
        self._totals: list[list[Eager] | None] = []
        self._collectives: list[Collective] = []

    @contextmanager
    def watching(self, compiles: bool) -> Iterator[None]:
        with Patches() as patches:
            follow_traces(patches, self._recorder.watch, compiles)
            watch_runtime(patches, self._recorder.watch)
            if "triton" in sys.modules:
                watch_triton(patches, self._recorder.watch)
            yield

    def end_call(self, counts: bool) -> None:
        """A call that only warms up does not count."""
        watch, calls = self._recorder.watch, self._recorder.take_calls()
        works, collectives = watch.totals.take()
        self._collectives += collectives
        if counts:
            self._steps.append(step_of(watch.tape, watch.tape.first, watch.tape.position, "call"))
            self._calls.append(calls)
            self._totals.append(works)
        watch.tape.drop_until(watch.tape.position)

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
