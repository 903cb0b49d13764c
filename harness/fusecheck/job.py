"""What a rank is asked to do, and what it answers."""

from __future__ import annotations

import os
import sys
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .errors import UsageError, suggest
from .plan import RankPlan
from .workload import Workload, WorkloadRef, pack

SCHEDULERS = ("stock", "fixed")


def check_scheduler(scheduler: str) -> None:
    if scheduler not in SCHEDULERS:
        raise UsageError(f"no scheduler {scheduler!r}{suggest(str(scheduler), SCHEDULERS)}")


def check_world_size(world_size: int) -> None:
    if type(world_size) is not int or world_size < 1:
        raise UsageError(f"the world size must be a whole number from 1, not {world_size!r}")


@dataclass(frozen=True)
class Job:
    workload: WorkloadRef
    params: bytes
    """Pickled, like `config`: values may need the workload's module, which a rank imports first."""
    config: bytes
    world_size: int
    scheduler: str
    compile_kernels: bool = False
    interpret: bool = False
    measure_memory: bool = False
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    folder: str = field(default_factory=os.getcwd)
    import_path: tuple[str, ...] = field(default_factory=lambda: tuple(sys.path))
    environment: Mapping[str, str | None] = field(default_factory=dict)
    """Variables that the caller has set or removed since the rank started."""
    rank: int = 0
    """The rank to stand in for, where one process stands in for all."""

    @classmethod
    def of(
        cls,
        workload: Workload | str,
        params: Mapping[str, Any],
        config: Mapping[str, Any],
        world_size: int,
        scheduler: str,
        **checks: Any,
    ) -> Job:
        check_scheduler(scheduler)
        check_world_size(world_size)
        packed = pack(dict(params), "params"), pack(dict(config), "config")
        return cls(WorkloadRef.of(workload), *packed, world_size, scheduler, **checks)


@dataclass
class Done:
    plan: RankPlan
    torch: str
    device: str
    mismatches: list[str] = field(default_factory=list)
    not_compared: str | None = None
    """Why results were not compared with eager's."""
    compile_seconds: float = 0.0


@dataclass
class Raised:
    summary: str
    traceback: str = ""
    wrong_usage: bool = False
    culprit: int | None = None
    """The rank at fault, if that is not the one that raised."""
    at: float = 0.0
    rank_is_usable: bool = False
    """Whether the process can take another job."""
