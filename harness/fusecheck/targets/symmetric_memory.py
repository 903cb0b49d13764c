"""Two ways in which torch's symmetric memory hangs ranks that serve many jobs."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from ..common.patches import Patches

_PROBE_GROUP = "fusecheck_probe"
_EXCHANGE_KEY = re.compile(r"SymmetricMemory/(\d+)/")


def finish_allocations(patches: Patches) -> None:
    """An allocation only queues the memset of its signal pad, and the rendezvous does not wait.

    A peer whose GPU is ahead then signals first, the memset wipes that, and both wait for ever.
    """

    def allocate(stock: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        tensor = stock(*args, **kwargs)
        torch.cuda.synchronize(tensor.device)
        return tensor

    patches.wrap(c10d._SymmetricMemory, "empty_strided_p2p", allocate)


class _Stopped(Exception):
    pass


class _ProbingStore(dist.Store):
    """Notes the first key of a rendezvous, and ends it there."""

    key = ""

    def set(self, key: str, value: bytes) -> None:
        self.key = key
        raise _Stopped


class ExchangeCounter:
    """A rendezvous numbers its keys in the store by a counter of the process, not of the group.

    Ranks that sat out a smaller test are then behind, and wait for keys that nobody writes
    (pytorch#196082). torch cannot read or set the counter. But a rendezvous that is stopped at its
    first key shows it, and advances it by one.
    """

    def __init__(self, device: torch.device) -> None:
        self._store = _ProbingStore()
        self._group = dist.ProcessGroup(self._store, 0, 1)
        self._tensor = None
        self._device = device

    def step(self) -> int | None:
        """The counter before this step, or None where this torch has no such counter."""
        self._store.key = ""
        c10d._register_process_group(_PROBE_GROUP, self._group)
        try:
            with suppress(_Stopped, RuntimeError):
                if self._tensor is None:
                    self._prepare()
                c10d._SymmetricMemory.rendezvous(self._tensor, _PROBE_GROUP)
        finally:
            c10d._unregister_process_group(_PROBE_GROUP)
        found = _EXCHANGE_KEY.search(self._store.key)
        return int(found[1]) if found else None

    def advance_past(self, value: int, current: int) -> None:
        for _ in range(value - current):
            self.step()

    def _prepare(self) -> None:
        memory = c10d._SymmetricMemory
        memory.set_group_info(_PROBE_GROUP, 0, 1, self._store)
        self._tensor = memory.empty_strided_p2p((8,), (1,), torch.uint8, self._device)
