"""The Runner of one of torchrun's ranks. All of them make each call together."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ..common.errors import FusecheckError, RankError, UsageError
from ..ranks import faults
from ..ranks.status import Snapshot, Status
from ..runner import Result, Runner
from ..targets.outcome import Done
from ..workload.job import Job
from .barriers import Barriers, BarrierTimeout, TooFewRanks
from .store import RankInfo

if TYPE_CHECKING:
    from .rank import InProcessRank

_START_SECONDS = 600.0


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
        rank.prepare(job.world_size)
        self._barriers.within_phase(None, _START_SECONDS)
        status = rank.run(job, timeout)
        # A rank outside the job waits for all of it, the others only for slower ranks.
        statuses = self._statuses(status, timeout)
        if all(isinstance(status.state, Done) for status in statuses.values()):
            return [status.state for status in statuses.values() if isinstance(status.state, Done)]
        error = faults.failure(statuses) or faults.hang(statuses, timeout)
        if not isinstance(error, UsageError) or len({type(s.state) for s in statuses.values()}) > 1:
            rank.reset()
            health = self._barriers.within_phase(rank.is_healthy(), _START_SECONDS)
            if not all(health.values()):
                self.broken = "a CUDA error has left a rank's process unusable"
        raise error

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
            self._rank = InProcessRank(
                self.target, self._rank_info, self._barriers, self._abort_run
            )
        return self._rank

    def close(self) -> None:
        super().close()
        if self._rank is not None and self.broken is None:
            self._rank.close()
