"""Barriers that exchange values through torchrun's store, never through a test's process group."""

import time
from collections.abc import Iterable
from typing import Any

from ..common import wire
from ..common.errors import FusecheckError, RankError
from ..common.text import name_ranks


class PeerLeft(FusecheckError):
    """Another rank ended the test before this point. Its verdict is the one that counts."""

    def __init__(self, rank: int) -> None:
        super().__init__(f"rank {rank} ended the test without this call of fusion.run")
        self.rank = rank


class PeerStopped(FusecheckError):
    """Another rank has ended its pytest session."""


class BarrierTimeout(RankError):
    """A rank did not reach a barrier in time, so the ranks cannot go on together."""


class Barriers:
    def __init__(self, store: Any, rank: int, world_size: int) -> None:
        self.store, self.rank, self.ranks = store, rank, range(world_size)
        self._phase = self._step = 0

    @property
    def key(self) -> str:
        return f"{self._phase}.{self._step}"

    def post(self, key: str, value: Any) -> None:
        self.store.set(f"{key}/{self.rank}", wire.encode(value))

    def posted(self, key: str, ranks: Iterable[int] | None = None) -> list[int]:
        return [
            r for r in (self.ranks if ranks is None else ranks) if self.store.check([f"{key}/{r}"])
        ]

    def read(self, key: str, ranks: Iterable[int]) -> dict[int, Any]:
        return {rank: wire.decode(self.store.get(f"{key}/{rank}")) for rank in ranks}

    def within_phase(self, value: Any, seconds: float) -> dict[int, Any]:
        """A barrier inside a test, which some rank may have left already."""
        self._step += 1
        return self._gather(self.key, value, seconds, f"{self._phase}.end")

    def end_phase(self, value: Any, seconds: float) -> dict[int, Any]:
        key, self._phase, self._step = f"{self._phase}.end", self._phase + 1, 0
        return self._gather(key, value, seconds, None)

    def end_session(self, value: Any, seconds: float) -> dict[int, Any]:
        values = self._gather("end", value, seconds, None)
        self.post("left", None)
        # Rank 0 may be hosting the store, so it leaves last.
        deadline = time.monotonic() + 10
        while (
            self.rank == 0
            and len(self.posted("left")) < len(self.ranks)
            and time.monotonic() < deadline
        ):
            time.sleep(0.01)
        return values

    def _gather(self, key: str, value: Any, seconds: float, exit_key: str | None) -> dict[int, Any]:
        self.post(key, value)
        start, missing = time.monotonic(), list(self.ranks)
        while True:
            # Read before the arrivals: a rank that has arrived and then left is not missing.
            left = self.posted(exit_key, missing) if exit_key else []
            stopped = self.posted("end", missing) if key != "end" else []
            arrived = self.posted(key, missing)
            missing = [rank for rank in missing if rank not in arrived]
            if not missing:
                return self.read(key, self.ranks)
            if gone := [rank for rank in missing if rank in left]:
                raise PeerLeft(gone[0])
            if gone := [rank for rank in missing if rank in stopped]:
                raise PeerStopped(f"{name_ranks(gone)} ended the session")
            if (waited := time.monotonic() - start) > seconds:
                what = f"timed out after {seconds:g} s: {name_ranks(missing)} did not arrive"
                raise BarrierTimeout(missing[0], what)
            time.sleep(min(0.1, 0.002 + waited / 10))


class TooFewRanks(FusecheckError):
    """The test needs more ranks than torchrun started."""
