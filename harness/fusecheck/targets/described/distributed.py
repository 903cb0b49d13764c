"""`torch.distributed` for one rank of a program, with no other rank to talk to.

Collectives move nothing. Rank 0 is always captured, so what it broadcasts as objects, and the
barriers that it has passed, reach the other captured ranks through a folder.
"""

import itertools
import os
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ...common.files import write_atomically
from ...scheduler.patches import Patches, arguments_of, returns
from .runtime import NoOp


def fake_process_groups(patches: Patches, rank_0_ended: Path) -> None:
    """The file `rank_0_ended` appears in the shared folder when no more will come."""
    messages = _FromRank0(rank_0_ended)
    stand_ins = {
        "init_process_group": _join,
        "barrier": messages.barrier,
        "monitored_barrier": messages.barrier,
        "broadcast_object_list": messages.broadcast,
        "all_gather_object": _gather_copies,
        "gather_object": _gather_copies,
    }
    for name, stand_in in stand_ins.items():
        patches.wrap(c10d, name, stand_in)
        patches.replace(dist, name, getattr(c10d, name))
    patches.replace(dist.device_mesh, "init_process_group", c10d.init_process_group)
    patches.wrap(c10d, "_new_process_group_helper", _fake_group)
    # DDP's reducer works outside the compiled graphs, and asks the driver for events.
    for name in ("Reducer", "Logger"):
        patches.replace(dist, name, NoOp)
    hooks = "_register_comm_hook", "_register_builtin_comm_hook"
    for name in ("_verify_params_across_processes", *hooks):
        patches.replace(dist, name, returns(None))


def _join(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    given = arguments_of(stock, args, kwargs)
    place = {
        name: given[name] if given[name] >= 0 else int(os.environ[name.upper()])
        for name in ("rank", "world_size")
    }
    stock("fake", store=FakeStore(), **place)


def _fake_group(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    fake = {"backend": dist.Backend("fake"), "backend_options": None, "device_id": None}
    return stock(**{**arguments_of(stock, args, kwargs), **fake})


def _gather_copies(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    given = arguments_of(stock, args, kwargs)
    gathered = given.get("object_list") or given.get("object_gather_list") or []
    gathered[:] = [given["obj"]] * len(gathered)


class _FromRank0:
    def __init__(self, ended: Path) -> None:
        self._ended, self._numbers = ended, itertools.count()

    def barrier(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = arguments_of(stock, args, kwargs)
        self._share(given["group"], [])
        return NoOp() if given.get("async_op") else None

    def broadcast(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        given = arguments_of(stock, args, kwargs)
        if not given["src"] and not given.get("group_src"):
            self._share(given["group"], given["object_list"])

    def _share(self, group: Any, objects: list[Any]) -> None:
        if dist.get_world_size(group) != dist.get_world_size():
            return
        message = self._ended.with_name(f"message-{next(self._numbers)}")
        if dist.get_rank() == 0:
            write_atomically(message, pickle.dumps(objects))
            return
        while not message.exists() and not self._ended.exists():
            time.sleep(0.02)
        if message.exists():
            objects[:] = pickle.loads(message.read_bytes())
