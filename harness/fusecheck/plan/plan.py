"""The Plan of a run, and its JSON."""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..common.errors import FusecheckError
from ..common.files import from_plain_data, write_atomically
from ..scheduler.releases import release_name
from .assertions import PlanAssertions
from .model import Graph, Launch, Missed, RankPlan, Totals
from .outline import outline, rank_groups

FORMAT = 1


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
        """The first rank's totals for one step."""
        return self.ranks[0].totals()

    @property
    def invented(self) -> list[str]:
        return list(dict.fromkeys(line for rank in self.ranks for line in rank.invented))

    @property
    def missed(self) -> list[Missed]:
        return [miss for graph in self.graphs for miss in graph.missed]

    @property
    def is_imported(self) -> bool:
        """Whether it was read from output code, which tells less than a capture does."""
        return self.target == "imported"

    @property
    def code(self) -> str:
        return "\n".join(graph.code for graph in self.graphs)

    @property
    def ranks_agree(self) -> bool:
        return len(rank_groups(self.ranks)) == 1

    @property
    def release(self) -> str:
        return release_name(self.torch)

    def __str__(self) -> str:
        return outline(self)

    def __repr__(self) -> str:
        return f"<Plan of {self.workload}: {self.kernel_count} kernels, {self.scheduler} scheduler>"

    def to_json(self) -> dict[str, Any]:
        data = dataclasses.asdict(self)
        del data["code_folder"]
        ranks = data.pop("ranks")
        summary = {"ranks_agree": self.ranks_agree, "graphs": ranks[0]["graphs"]}
        return {"format": FORMAT, **data, **summary, "ranks": ranks}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Plan:
        if data["format"] != FORMAT:
            raise ValueError(f"it has format {data['format']!r}, and this fusecheck reads {FORMAT}")
        return from_plain_data({**data, "code_folder": None}, cls)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), json.dumps(self.to_json(), indent=1) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        try:
            return cls.from_json(json.loads(Path(path).read_bytes()))
        except KeyError as error:
            raise FusecheckError(f"{path} is not a saved plan: it lacks {error}") from None
        except (OSError, TypeError, ValueError) as error:
            raise FusecheckError(f"cannot read the plan {path}: {error}") from None


def rank_from_json(data: dict[str, Any]) -> RankPlan:
    return from_plain_data(data, RankPlan)
