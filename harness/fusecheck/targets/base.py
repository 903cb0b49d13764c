"""What running a job needs from a target."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..workload import Env
from ..workload.job import Job
from .peers import Peers


class Target(ABC):
    device_model: str

    @abstractmethod
    def world(self, job: Job) -> AbstractContextManager[Env]: ...

    @abstractmethod
    def peers(self, job: Job) -> Peers | None:
        """The other ranks, or None where nothing is run."""

    def building(self) -> AbstractContextManager[object]:
        """A context around the call of the workload."""
        return nullcontext()

    @abstractmethod
    def compiling(self) -> AbstractContextManager[object]:
        """A context around the calls of the compiled function."""

    def eagerly(
        self, mode: AbstractContextManager[object] | None = None
    ) -> AbstractContextManager[object]:
        """A context around uncompiled calls. `mode` is a dispatch mode that is to see their ops."""
        return mode or nullcontext()

    def data_of(self, value: Any) -> Any:
        """A result in a form that can be compared."""
        return value

    def notes(self) -> list[str]:
        """What the job's Plan should say about the way it was made."""
        return []

    def races(self) -> list[str]:
        """The data races that the interpreter saw in the job's kernels."""
        return []

    @abstractmethod
    def peak_of(self, run: Callable[[], None]) -> int:
        """The most bytes that `run` holds at once on the device."""

    def clean_up(self) -> None:
        """Free the last job's memory, while the caller reads its answer."""
        gc.collect()
