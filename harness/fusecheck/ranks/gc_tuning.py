"""Keeping a rank's garbage tuner from walking torch's long-lived objects again and again."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS_PER_COLLECTION = 100_000
"""The default threshold of 700 makes gc rescan Inductor's long-lived IR thousands of times."""
_JOBS_PER_FREEZE = 16
_IMPORTS_PER_FREEZE = 50


class GcTuner:
    """Create it before torch is imported."""

    def __init__(self) -> None:
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        self._jobs = self._modules = 0

    @contextmanager
    def after_job(self) -> Iterator[None]:
        """Wrap a full collection. After many jobs or imports, `gc.freeze` the survivors."""
        self._jobs += 1
        imported = len(sys.modules) - self._modules
        if self._jobs < _JOBS_PER_FREEZE and imported < _IMPORTS_PER_FREEZE:
            yield
            return
        gc.unfreeze()  # Some of the earlier survivors may have died since.
        yield
        gc.freeze()
        self._jobs, self._modules = 0, len(sys.modules)
