"""From a workload to a Plan. The caller's process imports no torch for this."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import metadata, util
from pathlib import Path
from typing import Any, TypeVar

from .common.errors import FusecheckError, RankError, UsageError
from .common.settings import DEFAULT_TIMEOUT
from .common.text import name_ranks
from .costs.machine import Machine
from .plan import Plan, collectives
from .ranks import middle
from .ranks.assembly import Subject, assemble
from .ranks.group import RankGroup
from .ranks.leases import GpuPool
from .ranks.warm import WarmRanks
from .targets import DESCRIBED, resolve
from .targets.description import Description, machine_of
from .targets.gpus import Found, find_gpus
from .targets.outcome import Done
from .workload import Workload
from .workload.job import Job

Result = TypeVar("Result")


class Mismatch(RankError):
    """The compiled results differ from eager's. `plan` is still whole."""

    plan: Plan


class Runner:
    """Runs workloads on one target, reusing its rank processes until it is closed."""

    def __init__(
        self, target: str | None = None, *, require_gpu: bool = False, leases: Path | None = None
    ) -> None:
        """Runners take turns on a GPU, unless they keep their `leases` in different folders."""
        target, self._gpu = resolve(target)
        if require_gpu and target not in (None, "cuda"):
            raise UsageError(f"a GPU is required, but the target {target} would not use it")
        self._asked_for = "cuda" if require_gpu else target
        self._warm: WarmRanks | None = None
        self._killed = False
        self._leases = leases
        self.compile_seconds = 0.0
        """How long the slowest rank spent compiling in the last run."""
        self.graphs_changed: Counter[str] = Counter()
        """For each fix, how many graphs it changed in the last run, on the first rank."""
        self.listing_log: str | None = None
        """If set, the file in which graphs are listed, for a reproducer of a run that fails."""

    @functools.cached_property
    def found(self) -> Found:
        return find_gpus() if self._asked_for in (None, "cuda") else Found(())

    @functools.cached_property
    def target(self) -> str:
        if self._asked_for == "cuda" and not self.found.gpus:
            raise UsageError(f"no GPU for the cuda target: {self.found.problem}")
        return self._asked_for or ("cuda" if self.found.gpus else "h100")

    def run(
        self,
        workload: Workload | str,
        *,
        params: Mapping[str, Any] | None = None,
        world_size: int = 1,
        scheduler: str = "stock",
        config: Mapping[str, Any] | None = None,
        all_ranks: bool = False,
        compile_kernels: bool = False,
        interpret: bool = False,
        measure_memory: bool = False,
        allow_eager: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> Plan:
        """Raises RankError if a rank fails or differs from eager, UsageError on a wrong request."""
        __tracebackhide__ = True
        checks = {
            "compile_kernels": compile_kernels,
            "interpret": interpret,
            "measure_memory": measure_memory,
            "allow_eager": allow_eager,
        }
        job = Job.of(workload, params or {}, config or {}, world_size, scheduler, **checks)
        job = dataclasses.replace(job, listing_log=self.listing_log)
        self._check_options(job)
        self.graphs_changed = Counter()
        if self.described_gpu:
            answers = self._describe(job, all_ranks, timeout)
        else:
            answers = self._run_ranks(job, timeout)
        self.compile_seconds = max(answer.compile_seconds for answer in answers)
        self.graphs_changed = Counter(answers[0].graphs_changed)
        return self._plan(job, answers, params or {}, config or {})

    @functools.cached_property
    def described_gpu(self) -> Description | None:
        if (gpu := self._gpu or resolve(self.target)[1]) and not util.find_spec("triton"):
            raise UsageError(
                "a described GPU needs Triton, which this build of torch did not bring: "
                "install fusecheck with its extra, as in `pip install '.[triton]'`"
            )
        return gpu

    @property
    def machine(self) -> Machine | None:
        """The GPU that steps are priced for."""
        gpu = self.described_gpu
        return gpu.machine if gpu else machine_of(self.found)

    def once(self, work: Callable[[], Result]) -> Result:
        """`work()`, done by only one of the processes that share this run."""
        return work()

    @contextmanager
    def gpus_for(self, world_size: int) -> Iterator[Sequence[str]]:
        """On the cuda target, the UUIDs of GPUs for processes that the caller starts."""
        if self.target != "cuda":
            yield ()
            return
        if self._warm is not None:
            self._warm.close()  # The warm ranks hold a lease of their own.
        pool = GpuPool([gpu.uuid for gpu in self.found.gpus], self._leases)
        lease = pool.acquire(min(world_size, len(pool.devices)))
        try:
            yield lease.devices
        finally:
            lease.release()

    def _check_options(self, job: Job) -> None:
        if job.interpret and self.target not in DESCRIBED:
            raise UsageError(
                f"interpret needs the h100 target: {self.target} runs the code itself, "
                "and always compares it with eager"
            )
        if job.compile_kernels and self.target == "cpu":
            raise UsageError(
                "compile_kernels needs the h100 or cuda target: cpu has no Triton kernels"
            )

    def _ranks(self) -> WarmRanks:
        if self._killed:
            raise FusecheckError("the run was interrupted")
        if self._warm is None:
            devices = [gpu.uuid for gpu in self.found.gpus] if self.target == "cuda" else []
            pool = GpuPool(devices, self._leases) if devices else None
            self._warm = WarmRanks(self.target, pool, self._start_group)
        return self._warm

    def _start_group(self, target: str, size: int, variables: Mapping[str, str]) -> RankGroup:
        return RankGroup(target, size, self._gpu.variables() if self._gpu else variables)

    def _run_ranks(self, job: Job, timeout: float) -> list[Done]:
        with self._ranks().group(job.world_size) as group:
            self._ranks()  # This raises if we were killed while waiting for GPUs.
            return group.run(job, timeout)

    def _describe(self, job: Job, all_ranks: bool, timeout: float) -> list[Done]:
        everyone = range(job.world_size)
        answers = self._generate(job, everyone if all_ranks else sorted({0, everyone[-1]}), timeout)
        traced = middle.ranks_to_trace(job.world_size, [x.plan.rank for x in answers])
        # An engine's ranks all run its own code, and starting it costs as much as compiling.
        if traced and not _is_engine(job):
            probe = dataclasses.replace(job, only_traces=True, interpret=False)
            found = dict(zip(traced, self._generate(probe, traced, timeout), strict=True))
            suspects = middle.ranks_to_compile(answers, found)
            compiled = [*suspects, *(answer.plan.rank for answer in answers)]
            answers[0].notes += middle.note_on_unchecked(job.world_size, compiled, found)
            if suspects:
                answers = middle.with_those_that_differ(
                    answers, self._generate(job, suspects, timeout)
                )
        try:
            collectives.check_plans([answer.plan for answer in answers])
        except RankError:
            if len(answers) < job.world_size:  # It takes a majority to tell which is the odd one.
                return self._describe(job, True, timeout)
            raise
        return answers

    def _generate(self, job: Job, ranks: Sequence[int], timeout: float) -> list[Done]:
        with self._ranks().group(1, unpatched=not _is_engine(job)) as group:
            group.is_patched = _is_engine(job)
            return [group.run(dataclasses.replace(job, rank=rank), timeout)[0] for rank in ranks]

    def _ranks_per_machine(self, world_size: int) -> int:
        return world_size

    def _plan(
        self, job: Job, answers: list[Done], params: Mapping[str, Any], config: Mapping[str, Any]
    ) -> Plan:
        __tracebackhide__ = True
        gpus = len(self.found.gpus) if self.target == "cuda" else 0
        plan = assemble(
            Subject.of_workload(job.workload.name, job.scheduler, params, config),
            answers,
            target=self._gpu.model if self._gpu else self.target,
            world_size=job.world_size,
            machine=self.machine,
            ranks_and_gpus=(self._ranks_per_machine(job.world_size), gpus),
        )
        if wrong := [answer for answer in answers if answer.mismatches]:
            where = name_ranks(answer.plan.rank for answer in wrong)
            details = "\n".join(f"  {problem}" for problem in wrong[0].mismatches[:10])
            error = Mismatch(wrong[0].plan.rank, f"results differ from eager on {where}", details)
            error.plan = plan
            raise error
        return plan

    def describe(self) -> str:
        """The target, torch, Triton and GPUs in use."""
        versions = ", ".join(f"{name} {_version(name)}" for name in ("torch", "triton"))
        names = [gpu.name for gpu in self.found.gpus]
        gpus = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
        nothing = "no GPU used" + (", nothing is run" if self.target in DESCRIBED else "")
        return f"target {self.target}, {versions}, {gpus or nothing}"

    def kill(self) -> None:
        """End the ranks for good, from any thread."""
        self._killed = True
        if self._warm is not None:
            self._warm.kill()

    def close(self) -> None:
        if self._warm is not None:
            self._warm.close()

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _is_engine(job: Job) -> bool:
    return (job.workload.module or "").startswith(f"{__package__}.integrations.")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
