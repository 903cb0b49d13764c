"""One job on one rank: build the workload, compile it, record it, check it."""

import dataclasses
import inspect
import os
import pickle
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch._dynamo.exc import TorchDynamoException

from ...capture.listing_log import logging_listings
from ...capture.recorder import Recorder
from ...common.errors import FusecheckError, UsageError, suggest
from ...plan import RankPlan
from ...scheduler.failures import graphs_changed
from ...workload import Case, Env, Workload, build, size_parameters
from ...workload.job import Job
from ..base import Target
from ..checks.calls import call_and_forget, run_all
from ..checks.eager import verify
from ..checks.memory import peaks
from ..checks.state import State
from ..interpreter import CannotInterpret
from ..outcome import Done, Raised, nothing_to_guard
from ..peers import Peers
from . import torch_settings
from .failures import causes, describe_failure
from .meshes import own_meshes
from .passes import running_passes
from .reruns import Reruns
from .set_up import dynamo_set_up, inductor_set_up
from .steps import CallSteps, Driver

_NOT_INDUCTORS = ("fusecheck.fixes", "guard_filter_fn", "use_aoti")


class Executor:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.peers: Peers | None = None
        self.busy = False
        """Whether an exception raised from a signal handler would be caught as the job's."""
        self._import_effects: dict[str | None, torch_settings.Settings] = {}

    def run(self, job: Job) -> Done | Raised:
        try:
            return self._attempt(job)
        except CannotInterpret as obstacle:
            reason = f"it cannot be interpreted: {obstacle}"
        answer = self._attempt(dataclasses.replace(job, interpret=False))
        if isinstance(answer, Done):
            answer.not_compared = reason
        return answer

    def _attempt(self, job: Job) -> Done | Raised:
        self.peers = failed_at = None
        try:
            with torch_settings.restored(), self.target.world(job) as env:
                try:
                    self.busy = True
                    return self._run(job, env)
                except BaseException as error:
                    failed_at, first = time.time(), error
                    raise
                finally:
                    self.busy = False
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # Also sys.exit and pytest.skip in a workload.
            for cause in causes(error):
                if isinstance(cause, CannotInterpret):
                    raise CannotInterpret(*cause.args) from None
            # After a CUDA error, cleaning up fails too, which would hide the cause.
            raised = describe_failure(first if failed_at else error, failed_at or time.time())
            # These errors leave nothing half done, unless other ranks wait for this one.
            is_clean = isinstance(error, FusecheckError) or any(
                isinstance(x, TorchDynamoException) for x in causes(error)
            )
            raised.rank_is_usable = is_clean and job.world_size == 1
            return raised

    def _run(self, job: Job, env: Env) -> Done:
        os.chdir(job.folder)
        sys.path[:] = dict.fromkeys([*job.import_path, *sys.path])
        torch_settings.apply(
            {("environment", name): value for name, value in job.environment.items()}
        )
        workload = self._load(job)
        torch_settings.seed(env.rank)
        with ExitStack() as stack:
            stack.enter_context(
                inductor_set_up(job.scheduler, pickle.loads(job.config), pinned=True)
            )
            stack.enter_context(own_meshes())
            params = pickle.loads(job.params)
            with self.target.building():
                case = build(workload, job.workload.name, env, params)
            stack.enter_context(dynamo_set_up(case.dynamo, pinned=True))
            if job.only_traces:
                return self._trace(env, case)
            stack.enter_context(logging_listings(job.listing_log))
            return self._compile_and_check(job, env, case, size_parameters(workload, params))

    def _load(self, job: Job) -> Workload:
        """A module is imported once, but the settings that it makes hold for all its workloads."""
        file = job.workload.file
        if file in self._import_effects:
            torch_settings.apply(self._import_effects[file])
            return job.workload.load()
        before = torch_settings.current()
        job.workload.import_module()
        self._import_effects[file] = torch_settings.changes(before, torch_settings.current())
        return job.workload.load()

    def _peers_to_compare_with(self, job: Job) -> Peers | None:
        return self.target.peers(job)

    def _trace(self, env: Env, case: Case) -> Done:
        """A rank that fails here gets no fingerprint, and is then compiled in earnest."""
        steps = CallSteps(recorder := Recorder())
        with self.target.compiling(), recorder, steps.watching(compiles=False):
            compiled = torch.compile(case.fn, **case.compile)
            try:
                for args in case.all_calls:
                    with recorder.watch.pushed():
                        compiled(*args)
            except Exception:
                return Done(RankPlan(env.rank, []), "", "")
        return steps.fingerprinted(Done(RankPlan(env.rank, []), "", ""))

    def _compile_and_check(self, job: Job, env: Env, case: Case, sizes: dict[str, int]) -> Done:
        _check_compile_arguments(case)
        if job.measure_memory and isinstance(case, Driver):
            raise UsageError("an engine has no eager run to measure: see plan.step.peak_bytes")
        self.peers = peers = self._peers_to_compare_with(job)
        calls = case.all_calls
        state = State(case) if peers else None
        recorder = Recorder(peers.check_order if peers else None, sizes)
        graphs_changed.clear()
        with self.target.compiling(), running_passes(case), recorder:
            compiled = torch.compile(case.fn, **case.compile)
            steps = CallSteps(recorder)

            def each_call() -> Iterator[Sequence[Any]]:
                for number, args in enumerate(calls):
                    yield args
                    steps.end_call(counts=number >= len(case.warm_up))

            with steps.watching(compiles=True):
                if isinstance(case, Driver):
                    steps.drive(case)
                elif state:
                    results = run_all(compiled, each_call(), state, recorder.watch.pushed)
                else:
                    for args in each_call():
                        call_and_forget(compiled, args, recorder.watch.pushed)
        plan, may_be_eager = steps.rank_plan(env.rank), job.allow_eager
        if isinstance(case, Driver):  # The engine's own arguments say whether it compiles.
            case.complete(plan)
            may_be_eager = True
        if nothing := nothing_to_guard(job.workload.name, [plan], may_be_eager):
            raise FusecheckError(nothing)
        done = steps.fingerprinted(Done(plan, str(torch.__version__), self.target.device_model))
        done.compile_seconds, done.notes = recorder.compile_seconds(), self.target.notes()
        done.graphs_changed = dict(graphs_changed)
        if job.compile_kernels:
            from ..checks.kernels import compile_kernels  # The cpu target needs no Triton.

            compile_kernels(plan)
        if peers and state:
            if env.device.type == "cuda":
                torch.cuda.synchronize()
            # The barrier keeps a missing collective from being paired with one of eager's.
            peers.gather("compiled")
        if job.measure_memory:
            found = peaks(case, compiled, state, self.target)
            plan.compiled_peak_bytes, plan.eager_peak_bytes = found
        if peers and state:
            races = self.target.races()
            recompiled = any(graph.recompiled for graph in plan.graphs)
            reruns = Reruns(case, state, peers, self.target, done.graphs_changed, recompiled)
            verdict = verify(case, results, reruns, state, peers, self.target, env.device)
            done.mismatches, done.not_compared = verdict
            done.mismatches += races
        else:
            done.not_compared = "this target runs nothing"
        return done


def _check_compile_arguments(case: Case) -> None:
    known = list(inspect.signature(torch.compile).parameters)[1:]
    for name in case.compile:
        if name not in known:
            raise UsageError(f"torch.compile has no argument {name!r}{suggest(name, known)}")
    options = {
        k: v for k, v in (case.compile.get("options") or {}).items() if k not in _NOT_INDUCTORS
    }
    torch_settings.checked_options(torch._inductor.config, options, "Inductor")
