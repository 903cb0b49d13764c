"""The environment variables of the processes that we start."""

import os
import site
from collections.abc import Mapping
from pathlib import Path

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
"""Where ranks on one machine listen. NCCL's monitor would have rival runs fight for one port."""

_LAUNCHERS = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE"),
)
_PREFIXES = ("TORCHELASTIC_", "PYTEST_", "EXPECTTEST_")


def inherited() -> dict[str, str]:
    """Our environment without a launcher's and pytest's variables.

    Only one process may accept expectations.
    """
    return {
        name: value
        for name, value in os.environ.items()
        if name not in _LAUNCHERS and not name.startswith(_PREFIXES)
    }


def changed_since(earlier: Mapping[str, str]) -> dict[str, str | None]:
    now = inherited()
    return {name: now.get(name) for name in {*earlier, *now} if now.get(name) != earlier.get(name)}


def for_ranks(world_size: int) -> dict[str, str]:
    cores = str(max(1, len(os.sched_getaffinity(0)) // world_size))
    variables = {
        "OMP_NUM_THREADS": cores,
        # A pool of compilers for each rank would import torch once more for each core.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # Skips a minute of trial compilations; the CPU's flags still decide.
        "TORCHINDUCTOR_VEC_ISA_OK": "1",
        **inherited(),
        **LOOPBACK,
        "PYTHONUNBUFFERED": "1",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    home = str(Path(__file__).parents[2])
    paths = [os.path.abspath(p) for p in variables.get("PYTHONPATH", "").split(os.pathsep) if p]
    if home not in (*site.getsitepackages(), site.getusersitepackages()):
        paths.insert(0, home)
    return {**variables, "PYTHONPATH": os.pathsep.join(paths)}
