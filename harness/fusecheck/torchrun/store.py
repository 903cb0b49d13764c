"""This process's place among ranks that the user started with torchrun, and their shared store."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from ..ranks.environment import LOOPBACK

_CLAIMED = "FUSECHECK_TORCHRUN_CLAIMED"
_JOIN = timedelta(minutes=10)


@dataclass(frozen=True)
class RankInfo:
    rank: int
    world_size: int
    local_rank: int
    local_size: int

    @property
    def on_one_machine(self) -> bool:
        return self.local_size == self.world_size


def claim() -> RankInfo | None:
    """This process's rank under torchrun, or None.

    Only the first caller gets it, since a pytest that a test starts inherits torchrun's variables.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ or _CLAIMED in os.environ:
        return None
    os.environ[_CLAIMED] = "1"
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    return RankInfo(*(int(os.environ[name]) for name in names))


def connect(rank_info: RankInfo) -> Any:
    """A store that all ranks share: torchrun's own, or else one that rank 0 hosts."""
    import torch.distributed as dist

    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    hosted = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if rank_info.on_one_machine:
        host = host if hosted else "127.0.0.1"
        for name, value in LOOPBACK.items():
            os.environ.setdefault(name, value)
    options: dict[str, Any] = {"is_master": False}
    if rank_info.rank == 0 and not hosted:
        # Left to itself, the store would listen on every interface.
        local = socket.gethostbyname(host).startswith("127.") and (
            rank_info.on_one_machine or host[0].isdigit()
        )
        listener = socket.create_server((host if local else "", port))
        options = {
            "is_master": True,
            "master_listen_fd": listener.detach(),
            "wait_for_workers": False,
        }
    # As a multi-tenant store it can serve the tests' own `init_process_group` too.
    store = dist.TCPStore(host, port, timeout=_JOIN, multi_tenant=True, **options)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"fusecheck/{attempt}", store)
