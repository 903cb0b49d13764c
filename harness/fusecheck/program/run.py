"""From a program to its Plan on a target. The caller's process imports no torch for this."""

import dataclasses
import os
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..common import secrets
from ..common.errors import FusecheckError, RankError, UsageError
from ..common.text import count, short_path
from ..costs.machine import ranks_per_node
from ..plan import Plan, RankPlan, collectives
from ..plan.plan import FAILED
from ..plan.step import Step
from ..ranks import environment, middle
from ..ranks.assembly import INVENTED, NOT_COMPARED, assemble
from ..runner import Runner
from ..sandbox import HeldBack, call_sandboxed
from ..targets.described import nvidia_smi
from ..targets.gpus import for_sharing_a_gpu
from ..targets.outcome import nothing_to_guard
from ..workload.job import check_world_size
from . import outbound
from .endings import unwinding_on_signals
from .journal import answers
from .ranks import Launcher, Outcome
from .request import TARGET_VARIABLE, ProgramRequest

HELD_BACK = "held back"
ROUTINE_NOTES = NOT_COMPARED, INVENTED
"""How the notes begin that nearly every program's plan has."""
_CHANGES_LISTED = 40


class ProgramFailed(RankError):
    """A program failed after a whole step. `plan` is that step's."""

    plan: Plan


def run_program(
    runner: Runner,
    program: ProgramRequest,
    *,
    world_size: int = 1,
    all_ranks: bool = False,
    timeout: float | None = None,
    allow_writes: Sequence[str | os.PathLike[str]] = (),
) -> Plan:
    """Raises RankError if a rank fails. `timeout` is for each rank."""
    __tracebackhide__ = True
    check_world_size(world_size)
    allowed = checked_paths(allow_writes)
    ranks = range(world_size) if all_ranks or not runner.described_gpu else {0, world_size - 1}
    return runner.once(
        lambda: capture(runner, program, sorted(ranks), world_size, timeout, allowed, True)
    )


def checked_paths(paths: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """An empty path, as from a variable that is not set, would let the whole project through."""
    is_list = isinstance(paths, list | tuple)
    if not is_list or not all(isinstance(x, str | os.PathLike) and str(x).strip() for x in paths):
        raise UsageError(f"the writes to allow are a list of paths, none empty, not {paths!r}")
    return [Path(path).expanduser().absolute() for path in paths]


def capture(
    runner: Runner,
    program: ProgramRequest,
    ranks: Sequence[int],
    world_size: int,
    timeout: float | None = None,
    allow_writes: Sequence[Path] = (),
    traces_others: bool = False,
) -> Plan:
    __tracebackhide__ = True
    gpu = runner.described_gpu
    with (
        unwinding_on_signals(),
        runner.gpus_for(world_size) as gpus,
        tempfile.TemporaryDirectory(prefix="fusecheck-run-") as name,
    ):
        shared = Path(name).resolve()
        at_once = min(len(ranks), len(os.sched_getaffinity(0))) if gpu else world_size
        common = _common_variables(runner, gpus, at_once, shared)
        node_size = ranks_per_node(world_size) if gpu else world_size
        variables = {
            rank: common | _place(rank, world_size, node_size, len(gpus))
            for rank in range(world_size)
        }
        launcher = Launcher(
            program, variables, ranks, shared, at_once, timeout, bool(gpu), traces_others
        )
        outcome, held = call_sandboxed(launcher, shared, allow_writes) if gpu else (launcher(), [])
        return _plan(runner, program, outcome, [*_listed(held)], len(gpus))


def _plan(
    runner: Runner, program: ProgramRequest, outcome: Outcome, held: list[str], gpus: int
) -> Plan:
    __tracebackhide__ = True
    gpu, failure, notes = runner.described_gpu, outcome.failure, held
    why = "this target runs nothing" if gpu else "the program was only recorded"
    done, world_size = answers(outcome.folders.values(), why)
    steps = min((answer.plan.steps for answer in done), default=0)
    if failure and not (steps and isinstance(failure, RankError)):
        raise _told(failure, held, program)
    if nothing := nothing_to_guard(program.name, [x.plan for x in done], program.allow_eager):
        raise _told(FusecheckError(nothing), held, program)
    for rank in outcome.folders.keys() - {answer.plan.rank for answer in done}:
        done.append(
            dataclasses.replace(done[0], plan=RankPlan(rank, [], eager=[], step=Step([], [])))
        )
    done.sort(key=lambda answer: answer.plan.rank)
    done = middle.with_those_that_differ(
        [answer for answer in done if answer.plan.rank not in outcome.suspects],
        [answer for answer in done if answer.plan.rank in outcome.suspects],
    )
    if outcome.traced:
        notes = [*notes, *middle.note_on_unchecked(world_size, outcome.folders, outcome.traced)]
    if isinstance(failure, RankError):
        cause = failure.what.partition("\n")[0]
        notes = [*notes, f"{FAILED} on rank {failure.rank} after {count(steps, 'step')}: {cause}"]
    plan = assemble(
        program.subject,
        done,
        target=gpu.model if gpu else runner.target,
        world_size=world_size,
        machine=runner.machine,
        ranks_and_gpus=(world_size, gpus),
        notes=notes,
    )
    if isinstance(failure, RankError):
        texts = (secrets.hide(x, program.secrets) for x in (failure.what, failure.details))
        error = ProgramFailed(failure.rank, *texts)
        error.plan = plan
        raise error
    if gpu:
        collectives.check_plans(plan.ranks)
    return plan


def _told(failure: FusecheckError, held: list[str], program: ProgramRequest) -> FusecheckError:
    """With no Plan to carry them, the writes that were held back are listed in the error."""

    def text(*parts: str) -> str:
        return secrets.hide("\n".join(filter(None, parts)), program.secrets)

    if isinstance(failure, RankError):
        return RankError(failure.rank, text(failure.what), text(failure.details, *held))
    return type(failure)(text(str(failure), *held))


def _listed(changes: Sequence[HeldBack]) -> Iterator[str]:
    """Yield a line for each write that was held back, with those to existing files first."""
    ordered = sorted(changes, key=lambda change: change.action == "create")
    for change in ordered[:_CHANGES_LISTED]:
        names = map(short_path, filter(None, (change.path, change.new_path)))
        paths = (name if name.isprintable() else ascii(name) for name in names)
        yield f"{HELD_BACK}: {change.action} {' to '.join(paths)}"
    if rest := ordered[_CHANGES_LISTED:]:
        yield f"{HELD_BACK}: {len(rest)} more, in {os.path.commonpath([x.path for x in rest])}"


def _common_variables(
    runner: Runner, gpus: Sequence[str], at_once: int, shared: Path
) -> dict[str, str]:
    variables = environment.for_ranks(at_once) | {"TORCHELASTIC_RUN_ID": uuid.uuid4().hex}
    if not (gpu := runner.described_gpu):
        return variables | {TARGET_VARIABLE: runner.target, "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    nvidia_smi.install(commands := shared / "bin")
    return {
        **variables,
        **gpu.variables(),
        **outbound.variables(shared),
        TARGET_VARIABLE: "described",
        "PATH": os.pathsep.join((str(commands), variables.get("PATH", os.defpath))),
    }


def _place(rank: int, world_size: int, node_size: int, gpus: int) -> dict[str, str]:
    """The variables that torchrun would set for this rank."""
    node, local_rank = divmod(rank, node_size)
    variables = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), world_size),
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": world_size // node_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": node_size,
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    if 0 < gpus < world_size:
        variables |= {"LOCAL_RANK": rank % gpus, **for_sharing_a_gpu(rank)}
    return {name: str(value) for name, value in variables.items()}
