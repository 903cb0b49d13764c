"""Reading what `time_steps.py` has written."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fusecheck import Plan
from fusecheck.profiler.importer import import_trace
from scripts.time_steps import stem


@dataclass
class Timed:
    name: str
    plan: Plan
    profile: Plan
    wall: float
    """In microseconds, with no profiler running."""

    @property
    def busy(self) -> float:
        return self.profile.step.busy_microseconds or 0


def read(folder: Path, names: Iterable[str]) -> Iterator[Timed]:
    for name in names:
        files = stem(folder, name)
        trace, wall = Path(f"{files}.trace.json"), Path(f"{files}.wall.json")
        yield Timed(
            name,
            Plan.load(f"{files}.plan.json.gz"),
            import_trace(trace, [trace.read_text()]),
            json.loads(wall.read_text())["microseconds"],
        )
