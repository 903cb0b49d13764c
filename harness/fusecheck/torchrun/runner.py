"""The Runner of one of torchrun's ranks. All of them make each call together."""

import atexit
import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from ..common.errors import FusecheckError, RankError, UsageError
from ..ranks import faults
from ..ranks.status import Snapshot, Status
from ..runner import Result, Runner
from ..targets.outcome import Done
from ..workload.job import Job
from .barriers import Barriers, BarrierTimeout, TooFewRanks
from .store import RankInfo
from .time_limit import HardLimit

if TYPE_CHECKING:
    from .rank import InProcessRank

_START_SECONDS = 600.0
_JOIN_SECONDS, _LEAVE_SECONDS, _WATCHDOG_SECONDS = 120.0, 30.0, 15.0


class TorchrunRunner(Runner):
    def __init__(
        self,
        target: str | None,
        require_gpu: bool,
        rank_info: RankInfo,
        barriers: Barriers,
        abort_run: Callable[[FusecheckError], None],
    ) -> None:
        super().__init__(target, require_gpu=require_gpu)
        self._rank_info, self._barriers, self._abort_run = rank_info, barriers, abort_run
        self._rank: InProcessRank | None = None
        self._limit = HardLimit()
        self.broken: str | None = None
        """Why no further test can run."""

    def describe(self) -> str:
        return f"{super().describe()}, {self._rank_info.world_size} ranks started by torchrun"

    def once(self, work: Callable[[], Result]) -> Result:
        mine: Result | FusecheckError | None = None
        if self._rank_info.rank == 0:
            try:
                mine = work()
            except FusecheckError as error:
                mine = error
        # The work has a time limit of its own.
        answer = self._barriers.within_phase(mine, math.inf)[0]
        if isinstance(answer, FusecheckError):
            raise answer
        return answer

    def _ranks_per_machine(self, world_size: int) -> int:
        return min(world_size, self._rank_info.local_size)

    def _agree_on(self, job: Job, seconds: float) -> Job:
        """Ranks that paired up different jobs would mix their collectives."""
        request = (job.workload.name, job.world_size, job.scheduler, self.target)
        requests = self._barriers.within_phase((request, job.id), seconds)
        for rank, (theirs, _) in requests.items():
            if theirs != requests[0][0]:
                details = f"rank 0: {requests[0][0]}\nrank {rank}: {theirs}"
                raise RankError(
                    rank, "the ranks called fusion.run with different arguments", details
                )
        if job.world_size > self._rank_info.world_size:
            started = self._rank_info.world_size
            raise TooFewRanks(f"needs {job.world_size} ranks, and torchrun started {started}")
        return dataclasses.replace(job, id=requests[0][1])

    def _generate(self, job: Job, ranks: Sequence[int], timeout: float) -> list[Done]:
        job = self._agree_on(job, timeout)
        mine: list[Done] | FusecheckError = []
        if self._rank_info.rank in ranks:
            try:
                mine = super()._generate(job, [self._rank_info.rank], timeout)
            except FusecheckError as error:
                mine = error
        answers = self._barriers.within_phase(mine, timeout + _START_SECONDS).values()
        if errors := [answer for answer in answers if isinstance(answer, FusecheckError)]:
            raise errors[0]
        return [done for answer in answers for done in answer]

    def _run_ranks(self, job: Job, timeout: float) -> list[Done]:
        rank = self._started()
        job = self._agree_on(job, timeout)
        with self._within(max(timeout, _JOIN_SECONDS), "forming the process group"):
            rank.prepare(job.world_size, _START_SECONDS)
        self._barriers.within_phase(None, _START_SECONDS)
        with self._within(timeout, "the workload"):
            status = rank.run(job, timeout)
        # A rank outside the job waits for all of it, the others only for slower ranks.
        statuses = self._statuses(status, timeout)
        if all(isinstance(status.state, Done) for status in statuses.values()):
            return [status.state for status in statuses.values() if isinstance(status.state, Done)]
        error = faults.failure(statuses) or faults.hang(statuses, timeout)
        if not isinstance(error, UsageError) or len({type(s.state) for s in statuses.values()}) > 1:
            with self._within(_LEAVE_SECONDS, "recovering from a fault", str(error)):
                rank.reset()
                is_healthy = rank.is_healthy()
            health = self._barriers.within_phase(is_healthy, _START_SECONDS)
            if not all(health.values()):
                self.broken = "a CUDA error has left a rank's process unusable"
        raise error

    def _within(self, seconds: float, what: str, *more: str) -> AbstractContextManager[None]:
        """The ranks' own watchdogs come first, since they can tell which rank is at fault."""
        test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0] or "the run"
        stuck = f"timed out after {seconds:g} s: rank {self._rank_info.rank} is stuck in {what}"
        lines = f"\nFAILED {test}", *more, stuck, "fusecheck: the ranks cannot go on"
        return self._limit.of(seconds + _WATCHDOG_SECONDS, "\n".join(lines))

    def _statuses(self, mine: Status | None, timeout: float) -> dict[int, Status]:
        limit = timeout + 10 if mine is None or isinstance(mine.state, Done) else 8
        try:
            statuses: dict[int, Any] = self._barriers.within_phase(mine, limit)
        except BarrierTimeout as late:
            key = self._barriers.key
            statuses = self._barriers.read(key, self._barriers.posted(key))
            known = {rank: status for rank, status in statuses.items() if status is not None}
            known.setdefault(late.rank, Status(Snapshot()))
            self._abort_run(faults.failure(known) or faults.hang(known, timeout))
            raise
        return {rank: status for rank, status in statuses.items() if status is not None}

    def _started(self) -> "InProcessRank":
        from .rank import InProcessRank

        if self._rank is None:
            # NCCL and symmetric memory can hang as Python shuts down, too.
            stuck = f"fusecheck: rank {self._rank_info.rank} is stuck as it exits"
            atexit.register(self._limit.set, 2 * _LEAVE_SECONDS, stuck)
            self._rank = InProcessRank(
                self.target, self._rank_info, self._barriers, self._abort_run
            )
        return self._rank

    def close(self) -> None:
        super().close()
        if self._rank is not None and self.broken is None:
            with self._within(_LEAVE_SECONDS, "leaving the process group"):
                self._rank.close()
