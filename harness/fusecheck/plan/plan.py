"""The Plan of a run, and its JSON."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..common.errors import FusecheckError, UsageError
from ..common.files import from_plain_data, open_text, write_atomically
from ..common.releases import release_name
from ..costs.machine import H100, Machine, ranks_per_node
from .assertions import PlanAssertions
from .launch import Launch
from .memory import memories_of
from .model import Graph, Missed, RankPlan, Server, Totals
from .outline import outline, rank_groups
from .price.launches import Pricer
from .price.steps import slowest, timelines
from .price.timeline import Timeline

FORMAT = 3
"""2 adds eager work, launches' details and estimated times. 3 adds the step and its price."""
SIZE_LIMIT = 512 << 20
EXCERPT = "parts of the code were cut out, so launches may be missing"
FAILED = "the program failed"
"""How the note begins on the plan of a program that failed after a whole step."""
_ITEMS = {"ranks": "captured rank", "graphs": "graph", "launches": "launch", "missed": "miss"}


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
    machine: Machine | None = None
    """The GPU that the step is priced for. None on the CPU, in a log and in an older plan."""
    prices: dict[str, str] = field(default_factory=dict)
    """The user's own prices, as formulas by op."""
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
        """The first rank's totals, the time of the slowest rank and the memory of the fullest."""
        totals = self.ranks[0].totals()
        if timeline := self.timeline:
            totals = dataclasses.replace(
                totals,
                microseconds=round(timeline.microseconds, 2),
                busy_microseconds=round(timeline.busy_microseconds, 2),
            )
        if not (memories := memories_of(self.ranks).values()):
            return totals
        return dataclasses.replace(
            totals,
            peak_bytes=max(memory.peak_bytes for memory in memories),
            reserved_bytes=max(memory.reserved_bytes for memory in memories),
            fits=all(memory.fits for memory in memories),
        )

    @property
    def pricer(self) -> Pricer:
        return Pricer(self.machine or H100, ranks_per_node(max(1, self.world_size)), self.prices)

    def timelines(self) -> list[Timeline]:
        """A timeline for each captured rank, or none if no GPU's step is known."""
        is_priced = self.machine or self.is_profiled
        return timelines(self.ranks, self.pricer, self.world_size) if is_priced else []

    @property
    def timeline(self) -> Timeline | None:
        """The slowest rank's timeline.

        Among ranks that wait for each other, it is the busiest's.
        """
        return slowest(self.timelines())

    @property
    def microseconds(self) -> float | None:
        """An estimate of the first rank's time in generated GPU kernels, for one step."""
        return self.ranks[0].microseconds()

    @property
    def invented(self) -> list[str]:
        return list(dict.fromkeys(line for rank in self.ranks for line in rank.invented))

    @property
    def failure(self) -> str | None:
        return next((note for note in self.notes if note.startswith(FAILED)), None)

    @property
    def missed(self) -> list[Missed]:
        return [miss for graph in self.graphs for miss in graph.missed]

    @property
    def is_imported(self) -> bool:
        """Whether it was read from output code, which tells less than a capture does."""
        return self.target == "imported"

    @property
    def is_profiled(self) -> bool:
        """Whether it was read from a profiler's trace, so that its times are measured."""
        return self.target == "profile"

    @property
    def code(self) -> str:
        return "\n".join(graph.code for graph in self.graphs)

    @property
    def ranks_agree(self) -> bool:
        return len(rank_groups(self.ranks)) == 1

    @property
    def release(self) -> str:
        return release_name(self.torch)

    @property
    def server(self) -> Server | None:
        return self.ranks[0].server

    @property
    def releases(self) -> str:
        """The releases that a golden file lists it under: `2.11`, or `2.11 with vllm 0.26`."""
        name, _, version = (self.server.engine if self.server else "").partition(" ")
        return self.release + f" with {name} {release_name(version)}" * bool(name)

    def batch_times(self) -> dict[int, float]:
        """A server's microseconds for a decode step, by the number of its requests."""
        rank, steps = self.ranks[0], self.server.batches if self.server else []
        graphs = [*rank.graphs, *(self.server.other_sides if self.server else ())]
        rank = dataclasses.replace(rank, graphs=graphs)
        played = (timelines([dataclasses.replace(rank, step=x)], self.pricer, 0)[0] for x in steps)
        requests = (x.serving.batch.requests if x.serving else 0 for x in steps)
        return {n: round(x.microseconds, 2) for n, x in zip(requests, played, strict=True)}

    def __str__(self) -> str:
        return outline(self)

    def __repr__(self) -> str:
        return f"<Plan of {self.workload}: {self.kernel_count} kernels, {self.scheduler} scheduler>"

    def to_json(self) -> dict[str, Any]:
        data = dataclasses.asdict(self)
        del data["code_folder"]
        ranks = data.pop("ranks")
        summary = {
            "ranks_agree": self.ranks_agree,
            "step": dataclasses.asdict(self.step),
            "graphs": ranks[0]["graphs"],
        }
        return {"format": FORMAT, **data, **summary, "ranks": ranks}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Plan:
        if data["format"] not in range(1, FORMAT + 1):
            newest = f"this fusecheck reads up to {FORMAT}"
            raise ValueError(f"it has format {data['format']!r}, and {newest}")
        plan = from_plain_data({**data, "code_folder": None}, cls)
        if not plan.ranks or not all(rank.graphs or rank.step for rank in plan.ranks):
            raise ValueError("it has no graphs")
        for rank in plan.ranks:
            known = [(rank.step, len(rank.graphs))] if rank.step else []
            if server := rank.server:
                known += ((x, len(rank.graphs) + len(server.other_sides)) for x in server.batches)
            if any({x.graph for x in step.events} - {None, *range(n)} for step, n in known):
                raise ValueError(f"the step of rank {rank.rank} runs a graph that it lacks")
        return plan

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), json.dumps(self.to_json(), indent=1) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        try:
            with open_text(Path(path)) as text:
                return cls.read(Path(path), iter(lambda: text.read(1 << 20), ""))
        except OSError as error:
            raise FusecheckError(f"cannot read the plan {path}: {error}") from None

    @classmethod
    def read(cls, path: Path, pieces: Iterable[str]) -> Plan:
        """Parse a plan from `pieces`, the text of the file at `path`."""
        try:
            data = json.loads("".join(_within_limit(pieces, path)))
            if not isinstance(data, dict):
                raise KeyError("format")
            return cls.from_json(data)
        except KeyError as error:
            raise FusecheckError(f"{path} is not a saved plan: it lacks {error}") from None
        except json.JSONDecodeError as error:
            raise FusecheckError(f"the plan {path} is cut short or damaged: {error}") from None
        except (EOFError, zlib.error, RecursionError, TypeError, ValueError) as error:
            raise FusecheckError(_in_users_terms(str(error), path)) from None


def _within_limit(pieces: Iterable[str], path: Path) -> Iterator[str]:
    size, read = path.stat().st_size, 0
    for piece in pieces:
        if max(size, read := read + len(piece)) > SIZE_LIMIT:
            limit = f"over the limit of {SIZE_LIMIT >> 20} MiB"
            raise UsageError(f"the plan {path} is {limit}: capture fewer ranks or layers")
        yield piece


def _in_users_terms(problem: str, path: Path) -> str:
    """Reword an error of msgspec's, which has the form "PROBLEM - at `$.ranks[0].graphs[1]`"."""
    what, _, where = problem.partition(" - at ")
    steps = re.findall(r"\.(\w+)(?:\[(\d+)\])?", where)
    parts = [f"{_ITEMS.get(name, name)} {int(at) + 1}" if at else repr(name) for name, at in steps]
    place = " of ".join(reversed(parts))
    if missing := re.search(r"missing required field `(\w+)`", what):
        return f"{path} is not a saved plan: {place or 'it'} lacks {missing[1]!r}"
    return f"cannot read the plan {path}: {f'in {place}: ' * bool(place)}{what.replace('`', '')}"


def rank_from_json(data: dict[str, Any]) -> RankPlan:
    return from_plain_data(data, RankPlan)
