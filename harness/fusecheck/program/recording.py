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

from ..capture.eager import EagerWatch
from ..capture.timeline import Timeline
from ..common.patches import Patches
from ..plan import Eager, Graph
from ..targets.execution.failures import describe_failure
from ..targets.gpus import device_model
from .journal import Journal
from .request import (
    CONFIG_VARIABLE,
    FOLDER_VARIABLE,
    SCHEDULER_VARIABLE,
    STEPS_VARIABLE,
    TARGET_VARIABLE,
    WhenImported,
)
from .steps import Steps
from .targets import set_up_target

if TYPE_CHECKING:
    from ..capture.recorder import Recorder


class Recording:
    """It lasts as long as the process."""

    def __init__(self, when_imported: WhenImported) -> None:
        self._folder = Path(os.environ[FOLDER_VARIABLE])
        self._patches, self._journal = Patches(), Journal(self._folder)
        self._steps = Steps(self._patches, self._end_step)
        self._numbers: dict[int, int] = {}
        self._exiting = self._has_stepped = False
        self._recorder: Recorder | None = None
        self._scheduler = os.environ[SCHEDULER_VARIABLE]
        self._config = bytes.fromhex(os.environ[CONFIG_VARIABLE])
        self._has_target = TARGET_VARIABLE in os.environ
        atexit.register(self._at_exit)
        if target := os.environ.get(TARGET_VARIABLE):
            set_up_target(target, self._patches, self._journal, self._folder, when_imported)
            sys.excepthook = self._write_failure
            self._journal.write_crashes()
        self._watch = EagerWatch(Timeline(all_inside=False, on_new=self._write_eager))
        self._patches.enter_context(self._watch.pushed())
        when_imported("torch._dynamo", self._follow_dynamo)
        # Only then, so that Inductor is imported under the program's own settings.
        when_imported("torch._inductor.compile_fx", self._record)

    def _follow_dynamo(self, _: ModuleType) -> None:
        from ..targets.execution.set_up import dynamo_set_up

        self._patches.enter_context(dynamo_set_up({}, pinned=self._has_target))
        self._watch.follow_dynamo(self._patches)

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
        joined = dist.is_available() and dist.is_initialized()
        rank = dist.get_rank() if joined else int(os.environ.get("RANK", 0))
        on_gpu = torch.cuda.is_initialized()
        plan = dataclasses.replace(self._recorder.rank_plan(rank), graphs=[graph])
        event = {
            "number": self._numbers.setdefault(id(graph), len(self._numbers)),
            "rank": dataclasses.asdict(plan),
            "world_size": dist.get_world_size() if joined else int(os.environ.get("WORLD_SIZE", 1)),
            "torch": str(torch.__version__),
            "device": device_model(torch.cuda.get_device_name()) if on_gpu else "cpu",
        }
        self._journal.write("graph", event)

    def _write_eager(self, work: Eager) -> None:
        self._journal.write("eager", dataclasses.asdict(work))

    def _write_timeline(self) -> None:
        if self._recorder is not None and self._recorder.graphs:
            plan = dataclasses.replace(self._recorder.rank_plan(0), graphs=[])
            plan.eager, plan.collectives = self._watch.timeline.take()
            self._journal.write("timeline", dataclasses.asdict(plan))

    def _count_call(self, graph: Graph) -> None:
        number = self._numbers[id(graph)]
        self._steps.count_call(number)
        self._journal.count(number, self._steps.calls[number])

    def _end_step(self, number: int, calls: list[int]) -> None:
        wanted = int(os.environ.get(STEPS_VARIABLE) or 0)
        if wanted and number > wanted:  # The program has caught SystemExit, and gone on.
            os._exit(0)
        self._journal.write("step", {"number": number, "calls": calls})
        self._write_timeline()
        self._journal.count_step()
        self._has_stepped = True
        if number == wanted and not self._exiting:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # Other ranks wait for this one's collectives.
            self._journal.mark_stopped()
            raise SystemExit(0)

    def _at_exit(self) -> None:
        self._exiting = True
        self._steps.settle()
        if not self._has_stepped:
            self._write_timeline()

    def _write_failure(self, kind: Any, error: BaseException, traceback: Any) -> None:
        self._journal.write("raised", dataclasses.asdict(describe_failure(error, time.time())))
