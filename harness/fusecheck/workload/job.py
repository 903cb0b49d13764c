"""What a rank is asked to do."""

from __future__ import annotations

import os
import sys
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..common.errors import UsageError, suggest
from .case import Workload
from .reference import WorkloadRef, pack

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
    allow_eager: bool = False
    only_traces: bool = False
    """Whether only the fingerprint is wanted."""
    listing_log: str | None = None
    """The file in which the ranks list each graph before they compile it."""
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
