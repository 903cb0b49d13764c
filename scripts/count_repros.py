"""For how many of some models' fixable misses `explain --repro` writes a script, and how fast.

    python -m scripts.count_repros --keep FOLDER

A model is compiled once, and all scripts are tried on one rank. A miss's time is its own search,
plus its model's compilation and the start of a rank, which each `fusecheck explain` pays anew.
"""

import argparse
import json
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from fusecheck import FusecheckError, Plan
from fusecheck.report.misses import Entry, fixable_misses
from fusecheck.repro.misses import reproduce_miss
from fusecheck.repro.trials import Trials
from fusecheck.runner import Runner

MODELS = (
    *("llama:train", "gpt2:train", "bert:train"),
    *("vit_base_patch16_224:train", "convnext_tiny:train"),
)
MOST_LINES, MOST_SECONDS = 49, 120


@dataclass(frozen=True)
class Time:
    wall: float
    cpu: float

    def __add__(self, other: "Time") -> "Time":
        return Time(self.wall + other.wall, self.cpu + other.cpu)

    def __str__(self) -> str:
        return f"{self.wall:.0f} s ({self.cpu:.0f} s of CPU)"


class Stopwatch:
    """It counts the CPU time of this process and its ranks, of which some retire meanwhile."""

    def __init__(self) -> None:
        self._wall, self._cpu = time.monotonic(), self._cpu_by_process()

    def read(self) -> Time:
        spent = (now - self._cpu.get(pid, 0) for pid, now in self._cpu_by_process().items())
        return Time(time.monotonic() - self._wall, sum(spent))

    @staticmethod
    def _cpu_by_process() -> dict[int, float]:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return {process.pid: sum(process.cpu_times()[:2]) for process in processes}


def captured(model: str, folder: Path) -> tuple[Plan, Time]:
    plan, seconds = folder / f"{model}.json", folder / f"{model}.seconds"
    if not seconds.exists():
        with Runner("h100") as runner:
            watch = Stopwatch()
            runner.run("fixtures.corpus.whole_models:model", params={"name": model}).save(plan)
            seconds.write_text(json.dumps(vars(watch.read())))
    return Plan.load(plan), Time(**json.loads(seconds.read_text()))


def is_reproduced(plan: Plan, entry: Entry, runner: Runner, before: Time, path: Path) -> bool:
    watch = Stopwatch()
    try:
        written = reproduce_miss(plan, entry, Trials(runner, plan.scheduler, {}))
    except FusecheckError as error:
        print(f"{path.stem}: {error}", flush=True)
        return False
    taken, lines = before + watch.read(), len(written.text.splitlines())
    path.write_text(written.text)
    print(f"{path.stem}: {lines} lines in {taken}, {written.shows}", flush=True)
    return lines <= MOST_LINES and taken.wall < MOST_SECONDS


def count(models: list[str], folder: Path) -> None:
    plans = {model: captured(model, folder) for model in models}
    totals = []
    with Runner("h100") as runner:
        watch = Stopwatch()
        runner.run("fixtures.defects.misses:missed_fusion")
        warming = watch.read()
        for model, (plan, compiling) in plans.items():
            found = [
                is_reproduced(plan, entry, runner, compiling + warming, folder / f"{model}-{at}.py")
                for at, entry in enumerate(fixable_misses(plan.graphs), 1)
            ]
            print(f"{model}: {sum(found)} of {len(found)}; it compiles in {compiling}", flush=True)
            totals += found
    print(f"{sum(totals)} of {len(totals)} in {MOST_LINES} lines and {MOST_SECONDS} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "models", nargs="*", default=MODELS, help="from fixtures/corpus/whole_models.py"
    )
    parser.add_argument("--keep", type=Path, help="for the scripts, and for plans to use again")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        count(list(options.models), options.keep or Path(folder))


if __name__ == "__main__":
    main()
