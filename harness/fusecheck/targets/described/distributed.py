"""`torch.distributed` for one rank of a program, with no connection to the others.

Objects that one rank sends, broadcasts or scatters really arrive, through a mailbox. Gathering
would need every rank to run, so its result is a guess.
"""

import hashlib
import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ...capture.frames import is_users
from ...common.patches import Patches, arguments_of, returns
from . import collectives
from .mailbox import Mailbox
from .runtime import NoOp


def fake_process_groups(
    patches: Patches, mailbox: Mailbox, note_invention: Callable[[], None]
) -> None:
    objects = _Objects(mailbox, note_invention)
    stand_ins = {
        "barrier": objects.barrier,
        "monitored_barrier": objects.barrier,
        "broadcast_object_list": objects.broadcast,
        "scatter_object_list": objects.scatter,
        "send_object_list": objects.send,
        "recv_object_list": objects.receive,
        "all_gather_object": objects.gather,
        "gather_object": objects.gather,
    }
    for name, stand_in in stand_ins.items():
        patches.wrap(c10d, name, _by_name(stand_in))
    backends: dict[Any, str] = {}
    patches.wrap(c10d, "init_process_group", partial(_join, backends))
    patches.wrap(dist, "get_backend", partial(_backend_asked_for, backends))
    for name in (*stand_ins, "init_process_group"):
        patches.replace(dist, name, getattr(c10d, name))
    patches.replace(dist.device_mesh, "init_process_group", c10d.init_process_group)
    patches.wrap(c10d, "_new_process_group_helper", partial(_fake_group, backends))
    collectives.guess_on_host(patches, note_invention)
    patches.replace(dist, "Logger", _Logger)
    patches.replace(dist.Reducer, "set_logger", returns(None))
    patches.replace(dist, "_verify_params_across_processes", returns(None))


class _Logger(NoOp):
    _get_ddp_logging_data = returns(SimpleNamespace(strs_map={}, ints_map={}))


def _by_name(stand_in: Callable[[dict[str, Any]], Any]) -> Callable[..., Any]:
    def call(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = arguments_of(stock, args, kwargs)
        return None if c10d._rank_not_in_group(given["group"]) else stand_in(given)

    return call


def _join(backends: dict[Any, str], stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    given = arguments_of(stock, args, kwargs)
    place = {
        name: given[name] if given[name] >= 0 else int(os.environ[name.upper()])
        for name in ("rank", "world_size")
    }
    stock("fake", store=FakeStore(), **place)
    backends[dist.group.WORLD] = given["backend"] or "nccl"


def _fake_group(backends: dict[Any, str], stock: Callable[..., Any], *a: Any, **k: Any) -> Any:
    given = arguments_of(stock, a, k)
    fake = {"backend": dist.Backend("fake"), "backend_options": None, "device_id": None}
    group, store = stock(**{**given, **fake})
    if given["backend"] != "fake":
        backends[group] = given["backend"]
    return group, store


def _backend_asked_for(
    backends: dict[Any, str], stock: Callable[..., Any], group: Any = None
) -> Any:
    """Tell the user's code the backend that it asked for, by which it may choose a device.

    The code of torch itself must still see that the group is fake.
    """
    own = stock(group)
    if not is_users(sys._getframe(2).f_code.co_filename):
        return own
    return backends.get(group) or backends.get(dist.group.WORLD, own)


class _Objects:
    """Each method takes a call's arguments by name."""

    def __init__(self, mailbox: Mailbox, note_invention: Callable[[], None]) -> None:
        self._mailbox, self._note_invention = mailbox, note_invention
        self._counts: Counter[str] = Counter()

    def barrier(self, given: dict[str, Any]) -> Any:
        """Ranks wait for rank 0, which often prepares files for all."""
        if 0 in (members := _members(given)):
            name = self._next_name("barrier", members)
            if dist.get_rank() == 0:
                self._mailbox.send(name, b"")
            else:
                self._mailbox.receive(name, 0, dist.get_rank())
        return NoOp() if given.get("async_op") else None

    def broadcast(self, given: dict[str, Any]) -> None:
        objects = given["object_list"]
        sent = self._pass_on("broadcast", _members(given), _rank(given, "src") or 0, objects)
        objects[:] = objects if sent is None else sent

    def scatter(self, given: dict[str, Any]) -> None:
        members, parts = _members(given), given["scatter_object_input_list"]
        parts = self._pass_on("scatter", members, _rank(given, "src") or 0, parts)
        if parts is not None:
            given["scatter_object_output_list"][0] = parts[members.index(dist.get_rank())]

    def send(self, given: dict[str, Any]) -> None:
        pair = [dist.get_rank(), _rank(given, "dst") or 0]
        self._pass_on("send", pair, pair[0], given["object_list"])

    def receive(self, given: dict[str, Any]) -> int:
        objects, sender = given["object_list"], _rank(given, "src")
        if sender is None:  # Any rank may send, and the one before this is the likeliest.
            self._note_invention()
            members = _members(given)
            sender = members[members.index(dist.get_rank()) - 1]
        sent = self._pass_on("send", [sender, dist.get_rank()], sender, objects)
        objects[:] = objects if sent is None else sent
        return sender

    def gather(self, given: dict[str, Any]) -> None:
        gathered = given.get("object_list") or given.get("object_gather_list") or []
        if len(gathered) > 1:
            self._note_invention()
        gathered[:] = [pickle.loads(pickle.dumps(given["obj"])) for _ in gathered]

    def _pass_on(self, kind: str, members: list[int], sender: int, objects: Any) -> Any:
        """The sender's objects, or None if it has ended without them."""
        name = self._next_name(kind, members)
        if dist.get_rank() == sender:
            self._mailbox.send(name, pickle.dumps(objects))
            return objects
        if (content := self._mailbox.receive(name, sender, dist.get_rank())) is None:
            self._note_invention()
            return None
        return pickle.loads(content)

    def _next_name(self, kind: str, members: list[int]) -> str:
        channel = f"{kind}-{hashlib.sha256(str(members).encode()).hexdigest()[:16]}"
        self._counts[channel] += 1
        return f"{channel}-{self._counts[channel]}"


def _members(given: dict[str, Any]) -> list[int]:
    return list(dist.get_process_group_ranks(given["group"] or dist.group.WORLD))


def _rank(given: dict[str, Any], role: str) -> int | None:
    """A call names a rank either within the world or within its group."""
    within_group = given.get(f"group_{role}")
    return given[role] if within_group is None else _members(given)[within_group]
