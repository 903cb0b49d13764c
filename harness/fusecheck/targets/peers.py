"""Exchanging values through a store, since the workload's own collectives may be mismatched."""

import time
from collections.abc import Sequence
from typing import Any

from torch.distributed import distributed_c10d

from ..common import wire
from ..plan import Graph, collectives
from ..workload import Env

_PATIENCE = 10.0
"""Seconds to wait for the plans of peers, which may run the same collectives uncompiled."""


class Peers:
    def __init__(self, store: Any, env: Env) -> None:
        self._store, self._rank, self._size = store, env.rank, env.world_size
        self.barriers = 0

    def gather(self, value: Any) -> list[Any]:
        """Wait for every rank's `value`."""
        self.barriers += 1
        everyone = self._exchange(f"barrier{self.barriers}", value, range(self._size), None)
        return list(everyone.values())

    def check_order(self, graph: Graph) -> None:
        """Raise if a rank is about to run other collectives than this one."""
        issued = collectives_issued()
        for members, sequence in collectives.by_group(graph.launches).items():
            if members in issued and len(members) > 1:
                key = f"order{members}@{issued[members]}"
                collectives.check_order(self._exchange(key, sequence, members, _PATIENCE))

    def _exchange(
        self, key: str, value: Any, ranks: Sequence[int], seconds: float | None
    ) -> dict[int, Any]:
        self._store.set(f"{key}/{self._rank}", wire.encode(value))
        start, missing = time.monotonic(), list(ranks)
        while missing := [rank for rank in missing if not self._store.check([f"{key}/{rank}"])]:
            waited = time.monotonic() - start
            if seconds is not None and waited > seconds:
                break
            time.sleep(min(0.05, 0.002 + waited / 10))
        arrived = (rank for rank in ranks if rank not in missing)
        return {rank: wire.decode(self._store.get(f"{key}/{rank}")) for rank in arrived}


class NoPeers(Peers):
    """The peers of a rank in a fake process group, where no other rank runs."""

    def __init__(self) -> None:
        self.barriers = 0

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def check_order(self, graph: Graph) -> None:
        """Do nothing, since the runner compares the plans of such ranks."""


def collectives_issued() -> dict[tuple[int, ...], int]:
    """For each set of ranks that this one forms a group with, how many collectives it has begun."""
    issued: dict[tuple[int, ...], int] = {}
    for group, ranks in list(distributed_c10d._world.pg_group_ranks.items()):
        if isinstance(group, int):  # Stands for the groups that this rank is not in.
            continue
        try:
            count = group._get_sequence_number_for_group()
        except RuntimeError:  # Not every backend counts.
            continue
        issued[tuple(ranks)] = issued.get(tuple(ranks), 0) + count
    return issued
