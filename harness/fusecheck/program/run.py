"""From a program to its Plan on a target. The caller's process imports no torch for this."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..common.errors import FusecheckError
from ..common.text import count, short_source
from ..plan import Plan, collectives
from ..ranks import environment
from ..runner import Runner
from ..scheduler.releases import warn_if_unsupported
from ..targets.description import ranks_per_node
from ..targets.gpus import for_sharing_a_gpu
from ..workload.job import check_world_size
from .launch import NOT_COMPARED, assembled
from .ranks import run_ranks
from .request import TARGET_VARIABLE, Program

_INVENTED = "read an invented value"
ROUTINE_NOTES = NOT_COMPARED, _INVENTED
"""How the notes begin that nearly every program's plan has."""


def run_program(
    runner: Runner,
    program: Program,
    *,
    world_size: int = 1,
    all_ranks: bool = False,
    timeout: float | None = None,
) -> Plan:
    """Raises RankError if a rank fails. `timeout` is for each rank."""
    __tracebackhide__ = True
    check_world_size(world_size)
    return runner.once(lambda: _run(runner, program, world_size, all_ranks, timeout))


def _run(
    runner: Runner, program: Program, world_size: int, all_ranks: bool, timeout: float | None
) -> Plan:
    gpu = runner.described_gpu
    with (
        runner.gpus_for(world_size) as gpus,
        tempfile.TemporaryDirectory(prefix="fusecheck-run-") as shared,
    ):
        ranks = range(world_size) if all_ranks or not gpu else sorted({0, world_size - 1})
        at_once = min(len(ranks), len(os.sched_getaffinity(0))) if gpu else world_size
        variables = variables_of_ranks(runner, ranks, world_size, gpus, at_once)
        folders = run_ranks(program, variables, Path(shared), at_once, timeout)
        reason = ["this target runs nothing"] if gpu else []
        plan = assembled(program, folders, *reason)
    if plan is None:
        raise FusecheckError(f"nothing was compiled: no graph of {program.name} reached Inductor")
    if idle := sorted(set(ranks) - {rank.rank for rank in plan.ranks}):
        plan.notes.append(f"nothing was compiled on rank {', '.join(map(str, idle))}")
    warn_if_unsupported(plan.torch)
    plan.params = program.params
    if gpu:
        plan.target = gpu.model
        plan.notes += [f"{_INVENTED}: {short_source(x)}" for x in plan.invented]
        collectives.check_plans(plan.ranks)
    elif 0 < len(gpus) < world_size:
        plan.notes.append(f"{world_size} ranks share {count(len(gpus), 'GPU')}")
    return plan


def variables_of_ranks(
    runner: Runner, ranks: Sequence[int], world_size: int, gpus: Sequence[str], at_once: int
) -> dict[int, dict[str, str]]:
    gpu = runner.described_gpu
    common = {
        "TORCHINDUCTOR_SHAPE_PADDING": "0",  # It is decided by timing.
        **environment.for_ranks(at_once),
        TARGET_VARIABLE: "described" if gpu else runner.target,
        **(gpu.variables() if gpu else {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}),
    }
    node_size = ranks_per_node(world_size) if gpu else world_size
    return {rank: common | _place(rank, world_size, node_size, len(gpus)) for rank in ranks}


def _place(rank: int, world_size: int, node_size: int, gpus: int) -> dict[str, str]:
    """torchrun's variables."""
    node, local_rank = divmod(rank, node_size)
    variables = {
        "RANK": rank,
        "WORLD_SIZE": world_size,
        "GROUP_RANK": node,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": node_size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 29500,
    }
    if 0 < gpus < world_size:
        variables |= {"LOCAL_RANK": rank % gpus, **for_sharing_a_gpu(rank)}
    return {name: str(value) for name, value in variables.items()}
