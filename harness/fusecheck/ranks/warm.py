"""Keeping groups of ranks warm between jobs, for as long as nobody else needs their GPUs."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .group import RankGroup
from .leases import GpuPool, Lease

MAX_RANKS = 16
"""Idle groups are closed beyond this many processes."""
IDLE_SECONDS = 1.0
"""Longer than pytest takes between two tests, so that a run of tests keeps its ranks."""
TURN_SECONDS = 60.0
"""How much work a holder does on GPUs that others wait for. Each handover restarts ranks."""


class WarmRanks:
    def __init__(
        self, target: str, pool: GpuPool | None = None, start: Callable[..., RankGroup] = RankGroup
    ) -> None:
        self._target, self._pool, self._start = target, pool, start
        self._groups: dict[int, RankGroup] = {}
        self._lease: Lease | None = None
        self._busy = threading.RLock()
        self._last_used = self._turn_used = 0.0

    @contextmanager
    def group(self, size: int, unpatched: bool = False) -> Iterator[RankGroup]:
        with self._busy:
            if unpatched and size in self._groups and self._groups[size].is_patched:
                self._groups.pop(size).close()
            group = self._group(size, self._lease_for(size, self._pool) if self._pool else {})
            before = group.worked
            try:
                yield group
            finally:
                # After a fault the ranks must restart anyway, so hand the GPUs on.
                self._turn_used += TURN_SECONDS if group.closed else group.worked - before
                self._last_used = time.monotonic()

    def _group(self, size: int, variables: dict[str, str]) -> RankGroup:
        group = self._groups.pop(size, None)
        if group is not None and not group.is_usable():
            group.close()
            group = None
        while self._groups and sum(self._groups) + size > MAX_RANKS:
            self._groups.pop(next(iter(self._groups))).close()
        self._groups[size] = group or self._start(self._target, size, variables)
        return self._groups[size]

    def _lease_for(self, size: int, pool: GpuPool) -> dict[str, str]:
        needed = min(size, len(pool.devices))
        if self._lease is not None:
            held, overdue = len(self._lease.devices), self._turn_used >= TURN_SECONDS
            if held < needed or ((held > needed or overdue) and pool.is_wanted(self._lease)):
                self.close()
        if self._lease is None:
            self._lease, self._turn_used = pool.acquire(needed), 0.0
            threading.Thread(
                target=self._release_when_wanted, args=(pool, self._lease), daemon=True
            ).start()
        return {"CUDA_VISIBLE_DEVICES": ",".join(self._lease.devices[:needed])}

    def _release_when_wanted(self, pool: GpuPool, lease: Lease) -> None:
        while self._lease is lease:
            time.sleep(0.1)
            with self._busy:
                idle = time.monotonic() - self._last_used > IDLE_SECONDS
                if self._lease is lease and idle and pool.is_wanted(lease):
                    self.close()

    def kill(self) -> None:
        """End the ranks from another thread, even in the middle of a job."""
        for group in list(self._groups.values()):
            group.kill()
        if lease := self._lease:
            lease.release()

    def close(self) -> None:
        with self._busy:
            while self._groups:
                self._groups.popitem()[1].close()
            if self._lease is not None:
                self._lease.release()
                self._lease = None
