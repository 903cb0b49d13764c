"""Inside the program: set up its target once torch is imported, and record what it compiles."""

import atexit
import dataclasses
import os
import pickle
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from ..capture.step.runtime import watch_runtime, watch_triton
from ..capture.step.tape import Tape
from ..capture.step.totals import Totals
from ..capture.step.watch import EagerWatch
from ..common import marker
from ..common.patches import Patches
from ..plan import Eager, Graph, RankPlan
from ..targets.execution.failures import describe_failure
from ..targets.execution.vllm_cache import bypass_vllms_cache
from ..targets.gpus import device_model
from .evaluation import Evaluation
from .journal import Journal
from .request import (
    CONFIG_VARIABLE,
    FOLDER_VARIABLE,
    SCHEDULER_VARIABLE,
    STEPS_VARIABLE,
    TARGET_VARIABLE,
    TRACE_VARIABLE,
    WhenImported,
)
from .steady import SteadyStep
from .steps import Ending, Steps
from .targets import set_up_target

if TYPE_CHECKING:
    from ..capture.recorder import Recorder

_FIRST_LOOK, _SPARE_REPEATS = 16, 512
"""A loop may come before the optimiser is made, so `--steps` ends only one that goes on and on."""


class Recording:
    """It lasts as long as the process."""

    def __init__(self, when_imported: WhenImported) -> None:
        self._folder = Path(os.environ[FOLDER_VARIABLE])
        self._patches, self._journal = Patches(), Journal(self._folder)
        self._tape = Tape(Evaluation(self._patches), on_launch=self._look_for_repeats)
        self._watch = EagerWatch(self._tape, Totals(all_inside=False, on_new=self._write_eager))
        self._steps = Steps(self._patches, self._tape, self._end_step)
        self._steady = SteadyStep(self._tape)
        self._wanted, self._next_look = int(os.environ.get(STEPS_VARIABLE) or 0), _FIRST_LOOK
        self._known: dict[str, Any] = {}
        self._numbers: dict[int, int] = {}
        self._exiting = self._has_stepped = False
        self._recorder: Recorder | None = None
        self._scheduler = os.environ[SCHEDULER_VARIABLE]
        self._config = bytes.fromhex(os.environ[CONFIG_VARIABLE])
        self._has_target = TARGET_VARIABLE in os.environ
        atexit.register(self._at_exit)
        if target := os.environ.get(TARGET_VARIABLE):
            set_up_target(
                target, self._patches, self._journal, self._watch, self._folder, when_imported
            )
            sys.excepthook = self._write_failure
            self._journal.write_crashes()
        self._patches.enter_context(self._watch.pushed())
        self._patches.replace(marker, "on_end", self._steps.mark)
        watch_runtime(self._patches, self._watch)
        when_imported("triton", lambda _: watch_triton(self._patches, self._watch))
        when_imported("vllm.compilation.decorators", bypass_vllms_cache)
        when_imported("torch._dynamo", self._follow_dynamo)
        # We wait for the program's import, so that Inductor is imported under its settings.
        when_imported("torch._inductor.compile_fx", self._record)

    def _follow_dynamo(self, _: ModuleType) -> None:
        from ..capture.tracing import follow_traces
        from ..targets.execution.set_up import dynamo_set_up

        self._patches.enter_context(dynamo_set_up({}, pinned=self._has_target))
        self._watch.follow_dynamo(self._patches)
        follow_traces(self._patches, self._watch, compiles=TRACE_VARIABLE not in os.environ)

    def _record(self, _: ModuleType) -> None:
        from ..capture.recorder import Recorder
        from ..targets.execution.set_up import inductor_set_up

        self._patches.enter_context(
            inductor_set_up(self._scheduler, pickle.loads(self._config), pinned=self._has_target)
        )
        self._recorder = Recorder(self._count_call, on_graph=self._write_graph, watch=self._watch)
        self._patches.enter_context(self._recorder)

    def _write_graph(self, graph: Graph) -> None:
        assert self._recorder is not None
        facts = self._facts()
        plan = dataclasses.replace(
            self._recorder.rank_plan(facts["number_of_rank"]), graphs=[graph]
        )
        number = self._numbers.setdefault(id(graph), len(self._numbers))
        self._journal.write("graph", {"number": number, "rank": dataclasses.asdict(plan), **facts})

    def _facts(self) -> dict[str, Any]:
        joined = dist.is_available() and dist.is_initialized()
        on_gpu = torch.cuda.is_initialized()
        return {
            "number_of_rank": dist.get_rank() if joined else int(os.environ.get("RANK", 0)),
            "world_size": dist.get_world_size() if joined else int(os.environ.get("WORLD_SIZE", 1)),
            "torch": str(torch.__version__),
            "device": device_model(torch.cuda.get_device_name()) if on_gpu else "cpu",
        }

    def _write_eager(self, work: Eager) -> None:
        self._journal.write("eager", dataclasses.asdict(work))

    def _write_totals(self) -> None:
        plan = self._recorder.rank_plan(0) if self._recorder else RankPlan(0, [])
        plan = dataclasses.replace(plan, graphs=[])
        plan.eager, plan.collectives = self._watch.totals.take()
        self._journal.write("totals", dataclasses.asdict(plan))

    def _write_steady_step(self) -> None:
        if (step := self._steady.step) and step.order:
            # At its exit, a program may have left its process group.
            self._known = self._known if self._exiting and self._known else self._facts()
            fingerprint = self._tape.fingerprint
            graphs = self._recorder.graphs if self._recorder else []
            steady = {
                "step": dataclasses.asdict(step),
                "is_provisional": not self._exiting and step.found_by in ("repeats", "whole run"),
                "graphs": sorted(self._steady.graphs_in_steps),
                "fingerprint": fingerprint.value,
                "graph_runs": fingerprint.runs_if_comparable(graphs),
            }
            self._journal.replace_step(steady | self._known)

    def _count_call(self, graph: Graph) -> None:
        number = self._numbers[id(graph)]
        self._steps.count_call(number)
        self._journal.count(number, self._steps.calls[number])

    def _end_step(self, ending: Ending) -> None:
        number = ending.number
        if self._wanted and number > self._wanted:
            # The program has caught our SystemExit, and gone on.
            os._exit(0)
        self._steady.add(ending, self._steps.set_up_until)
        # The step is large, so a long run writes it ever more rarely, and again as it exits.
        if number == self._wanted or number.bit_count() == 1 or number == 3:
            self._write_steady_step()
        self._journal.write("step", {"number": number, "calls": ending.calls})
        self._write_totals()
        self._journal.count_step()
        self._has_stepped = True
        if number == self._wanted:
            self._stop()

    def _look_for_repeats(self) -> None:
        """A server is killed in the end, so its step is written down ever and again."""
        if self._tape.ledger.launches < self._next_look or self._has_stepped:
            return
        self._next_look += min(self._next_look, 1 << 17)
        if self._steps.set_up_until is None and not torch.utils.data.get_worker_info():
            with self._watch.paused():
                times = self._steady.find_in_whole_run()
                self._write_steady_step()
            if 0 < self._wanted <= times - _SPARE_REPEATS:
                note = (
                    f"stopped after {times} repeats of its weights, with no optimiser made so far"
                )
                self._journal.write("note", note)
                self._stop()

    def _stop(self) -> None:
        if not self._exiting:
            if torch.cuda.is_initialized():
                with self._watch.paused():
                    torch.cuda.synchronize()  # Other ranks wait for this one's collectives.
            self._journal.mark_stopped()
            raise SystemExit(0)

    def _at_exit(self) -> None:
        self._exiting = True
        self._steps.settle()
        if not self._has_stepped and self._tape.ledger.launches:
            self._steady.find_in_whole_run()
            self._write_totals()
        self._write_steady_step()

    def _write_failure(self, kind: Any, error: BaseException, traceback: Any) -> None:
        self._journal.write("raised", dataclasses.asdict(describe_failure(error, time.time())))
