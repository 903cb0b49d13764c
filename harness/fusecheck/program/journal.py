"""What each process of a program writes down as it goes, since it may be killed at any time.

`PID.jsonl` has one event on each line. `PID.calls` has a running count for each graph.
`PID.steps` is as long as its count of steps. `PID.stopped` says that the process has made the steps
that were asked for. `PID.steady` has the step that stands for its run. `PID.crash` has its stack if
a signal has killed it.
"""

import faulthandler
import json
import os
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..common.files import from_plain_data
from ..plan import Eager, RankPlan
from ..plan.plan import rank_from_json
from ..plan.step import Step
from ..targets.outcome import Done, Raised

_COUNT = struct.Struct("q")
_TOTALS = "eager", "collectives", "graph_breaks", "skipped_frames", "breaks", "settings"


class Journal:
    """The writing end. A forked process gets files of its own."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._counts: dict[int, int] = {}

    def write(self, kind: str, value: Any) -> None:
        if self._folder.is_dir():  # A process that outlives the program has nobody to tell.
            with open(self._path("jsonl"), "a") as file:
                print(json.dumps({kind: value}), file=file)

    def replace_step(self, value: Any) -> None:
        if self._folder.is_dir():
            self._path("jsonl").touch()
            self._path("unfinished").write_text(json.dumps(value))
            self._path("unfinished").replace(self._path("steady"))

    def count(self, graph: int, calls: int) -> None:
        if os.getpid() not in self._counts:
            if not self._folder.is_dir():
                return
            self._counts[os.getpid()] = os.open(self._path("calls"), os.O_WRONLY | os.O_CREAT)
        os.pwrite(self._counts[os.getpid()], _COUNT.pack(calls), graph * _COUNT.size)

    def write_crashes(self) -> None:
        """Native code that reads a described GPU's memory dies with no traceback of its own."""
        if self._folder.is_dir():
            crash = os.open(self._path("crash"), os.O_WRONLY | os.O_CREAT)
            faulthandler.enable(crash, all_threads=False)

    def count_step(self) -> None:
        if self._folder.is_dir():
            with self._path("steps").open("a") as file:
                file.write(".")

    def mark_stopped(self) -> None:
        self._path("stopped").touch()

    def _path(self, suffix: str) -> Path:
        return self._folder / f"{os.getpid():010}.{suffix}"


@dataclass
class Process:
    """One process's journal, read back."""

    plan: RankPlan | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    """Among them `world_size`, `torch` and `device`."""
    invented: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    raised: Raised | None = None
    fingerprint: tuple[int | None, int | None] = None, None


def processes(folder: Path) -> Iterator[Process]:
    for file in sorted(folder.glob("*.jsonl")):
        process, numbers, step = Process(), [], None
        first_seen, totals = list[Eager](), None
        lines = file.read_text().splitlines(keepends=True)
        for event in (json.loads(line) for line in lines if line.endswith("\n")):
            match event:
                case {"graph": {"number": number, "rank": rank}}:
                    earlier = process.plan.graphs if process.plan else []
                    process.plan, process.facts = rank_from_json(rank), event["graph"]
                    process.plan.graphs[:0] = earlier
                    numbers.append(number)
                case {"step": latest}:
                    step = latest
                case {"eager": work}:
                    first_seen.append(Eager(**work))
                case {"totals": latest}:
                    totals = latest
                case {"invented": line}:
                    process.invented.append(line)
                case {"note": note}:
                    process.notes.append(note)
                case {"raised": raised}:
                    process.raised = Raised(**raised)
        steady = json.loads(x.read_text()) if (x := file.with_suffix(".steady")).exists() else None
        if steady and not process.plan:
            process.plan, process.facts = RankPlan(steady["number_of_rank"], []), steady
        if process.plan:
            calls = step["calls"] if step else _counts(file.with_suffix(".calls"))
            process.plan.steps = step["number"] if step else 0
            process.plan.invented = process.invented
            process.plan.counts_whole_run = not step
            process.plan.eager = first_seen  # All that a process which was killed has told.
            if totals:
                told = rank_from_json(totals)
                for name in _TOTALS:
                    setattr(process.plan, name, getattr(told, name))
            for number, graph in zip(numbers, process.plan.graphs, strict=True):
                graph.calls = calls[number] if number < len(calls) else 0
            if steady:
                _add_step(process.plan, steady, numbers)
                process.fingerprint = steady["fingerprint"], steady["graph_runs"]
        yield process


def _add_step(plan: RankPlan, steady: dict[str, Any], numbers: list[int]) -> None:
    """A process that was forked has only the graphs that it compiled itself."""
    step, positions = from_plain_data(steady["step"], Step), {x: at for at, x in enumerate(numbers)}
    if any(x.graph is not None and x.graph not in positions for x in step.events):
        return
    if steady["is_provisional"]:  # The process was killed, at some time after it wrote this.
        if set(numbers) - set(steady["graphs"]):
            return
        if step.found_by != "repeats":
            step.unseen, step.is_partial = [*step.unseen, "the end of a run that was killed"], True
    for event in step.events:
        event.graph = None if event.graph is None else positions[event.graph]
    plan.step, runs = step, Counter(event.graph for event in step.in_order())
    for number, (at, graph) in zip(numbers, enumerate(plan.graphs), strict=True):
        graph.last_calls, graph.calls = graph.calls, runs[at]
        graph.is_outside_steps = bool(steady["graphs"]) and number not in steady["graphs"]


def answers(folders: Iterable[Path], why_not_compared: str) -> tuple[list[Done], int]:
    """Each rank that compiled or launched something, and the world's size.

    A program that starts ranks of its own does so in each launch, and the first one counts.
    """
    ranks: dict[int, RankPlan] = {}
    facts, notes, fingerprints = [], [], dict[int, tuple[int | None, int | None]]()
    for folder in folders:
        found: dict[int, RankPlan] = {}
        told = list(processes(folder))
        for process in told:
            notes += process.notes
        for process in _main_processes(told):
            assert process.plan is not None
            facts.append(process.facts)
            fingerprints[process.plan.rank] = (
                (None, None) if process.raised else process.fingerprint
            )
            earlier = found.get(process.plan.rank)
            found[process.plan.rank] = _joined(earlier, process.plan) if earlier else process.plan
        helpers = [line for process in told for line in process.invented]
        for rank in found.values():
            rank.invented = list(dict.fromkeys(rank.invented + helpers))
        ranks = found | ranks
    done = [
        Done(rank, facts[0]["torch"], facts[-1]["device"], [], why_not_compared, notes=notes)
        for _, rank in sorted(ranks.items())
    ]
    for answer in done:
        answer.fingerprint, answer.graph_runs = fingerprints[answer.plan.rank]
    return done, max((fact["world_size"] for fact in facts), default=0)


def _main_processes(told: list[Process]) -> list[Process]:
    """The processes that compiled, and for a rank without one, its busiest process."""
    compiled = [x for x in told if x.plan and x.plan.graphs]
    others: dict[int, tuple[tuple[bool, int, int], Process]] = {}
    for process in told:
        if (plan := process.plan) and plan.step:
            own = (process.facts["device"] != "cpu", plan.steps, len(plan.step.order)), process
            others[plan.rank] = max(others.get(plan.rank, own), own, key=lambda x: x[0])
    taken = {x.plan.rank for x in compiled if x.plan}
    return [*(x for rank, (_, x) in others.items() if rank not in taken), *compiled]


def _joined(earlier: RankPlan, latest: RankPlan) -> RankPlan:
    """One rank's processes, each of which has compiled. The step is the later one's."""
    if latest.step:
        for event in (x for x in latest.step.events if x.graph is not None):
            event.graph = len(earlier.graphs) + (event.graph or 0)
        latest.step.left_out.append("the steps of the rank's earlier processes")
    latest.graphs[:0] = earlier.graphs
    if latest.eager is not None:
        latest.eager = [*(earlier.eager or ()), *latest.eager]
    latest.steps = max(latest.steps, earlier.steps)
    latest.invented = earlier.invented + latest.invented
    return latest


def steps_made(folder: Path) -> int:
    return max((path.stat().st_size for path in folder.glob("*.steps")), default=0)


def has_stopped(folder: Path) -> bool:
    """Whether every process that runs compiled code has made the steps that were asked for."""
    stopped = {path.stem for path in folder.glob("*.stopped")}
    return bool(stopped) and stopped >= {path.stem for path in folder.glob("*.calls")}


def _counts(file: Path) -> list[int]:
    return [count for (count,) in _COUNT.iter_unpack(file.read_bytes())] if file.exists() else []
