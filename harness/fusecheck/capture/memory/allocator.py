"""A model of CUDA's caching allocator: how it rounds, splits, keeps and gives back its blocks."""

import bisect
import os
import re
from collections.abc import Hashable
from dataclasses import dataclass

_MIB = 1 << 20
_GRAIN, _SMALL, _MEDIUM = 512, _MIB, 10 * _MIB
_SMALL_SEGMENT, _LARGE_SEGMENT = 2 * _MIB, 20 * _MIB
_SEGMENT_SPACING = 1 << 44
Pool = tuple[Hashable, bool]
"""A stream, and whether the pool is that of its small blocks."""


@dataclass(eq=False, slots=True)
class Block:
    pool: Pool
    address: int
    size: int
    is_free: bool = True
    before: "Block | None" = None
    after: "Block | None" = None


class Allocator:
    """A caching allocator that never runs out of memory, but goes on to reserve too much."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.allocated, self.reserved = capacity, 0, 0
        settings = (os.environ.get(f"PYTORCH_{name}_CONF", "") for name in ("CUDA_ALLOC", "ALLOC"))
        self._expands = bool(re.search(r"expandable_segments\s*:\s*True", " ".join(settings)))
        self._free: dict[Pool, list[tuple[int, int, Block]]] = {}
        self._last: dict[Pool, Block] = {}
        """The end of each pool's one expandable segment."""
        self._segments = 0

    @property
    def is_overdrawn(self) -> bool:
        """Whether a real GPU would be full.

        Expandable segments give gaps back, so only blocks count.
        """
        return (self.allocated if self._expands else self.reserved) > self.capacity

    def allocate(self, size: int, stream: Hashable) -> Block:
        size = _rounded(size, _GRAIN)
        pool = stream, size <= _SMALL
        free = self._free.setdefault(pool, [])
        at = bisect.bisect_left(free, (size, 0))
        # The end of an expandable segment counts as large as it can grow, so it is taken last.
        at += at < len(free) and free[at][2] is self._last.get(pool)
        if at < len(free):
            block = free.pop(at)[2]
        else:
            block = self._expand(pool, size) if self._expands else self._new_segment(pool, size)
        block.is_free, rest = False, block.size - size
        if rest >= _GRAIN if pool[1] or self._expands else rest > _SMALL:
            block.size = size
            self._list(self._link(block, rest))
        self.allocated += block.size
        return block

    def free(self, block: Block) -> None:
        self.allocated -= block.size
        if block.after and block.after.is_free:
            self._unlist(block.after)
            self._absorb_next(block)
        if block.before and block.before.is_free:
            self._unlist(block := block.before)
            self._absorb_next(block)
        self._list(block)

    def empty_cache(self) -> None:
        for block in [entry[2] for free in self._free.values() for entry in free]:
            is_whole = not (block.before or block.after)
            is_end = block is self._last.get(block.pool)
            if is_whole or is_end:
                self._unlist(block)
                kept = 0 if is_whole else block.size % _page(block.pool)
                self.reserved, block.size = self.reserved - block.size + kept, kept
                if is_end:
                    self._list(block)

    def _new_segment(self, pool: Pool, size: int) -> Block:
        size = _page(pool) if size < _MEDIUM else _rounded(size, _SMALL_SEGMENT)
        if self.reserved + size > self.capacity:
            self.empty_cache()
        self.reserved += size
        return self._segment(pool, size)

    def _expand(self, pool: Pool, size: int) -> Block:
        last = self._last.get(pool) or self._last.setdefault(pool, self._segment(pool, 0))
        if not last.is_free:
            last = self._link(last, 0)
        elif any(entry[2] is last for entry in self._free[pool]):
            self._unlist(last)
        more = _rounded(max(0, size - last.size), _page(pool))
        last.size, self.reserved = last.size + more, self.reserved + more
        return last

    def _segment(self, pool: Pool, size: int) -> Block:
        # The driver hands out falling addresses, which decide among free blocks of one size.
        self._segments += 1
        return Block(pool, (_SEGMENT_SPACING - self._segments) * _SEGMENT_SPACING, size)

    def _link(self, block: Block, size: int) -> Block:
        """A new free block directly after `block`."""
        new = Block(block.pool, block.address + block.size, size, before=block, after=block.after)
        if block.after:
            block.after.before = new
        block.after = new
        if self._last.get(block.pool) is block:
            self._last[block.pool] = new
        return new

    def _absorb_next(self, block: Block) -> None:
        assert block.after is not None
        if self._last.get(block.pool) is block.after:
            self._last[block.pool] = block
        block.size, block.after = block.size + block.after.size, block.after.after
        if block.after:
            block.after.before = block

    def _list(self, block: Block) -> None:
        block.is_free = True
        bisect.insort(self._free[block.pool], (block.size, block.address, block))

    def _unlist(self, block: Block) -> None:
        free = self._free[block.pool]
        del free[bisect.bisect_left(free, (block.size, block.address))]


def _page(pool: Pool) -> int:
    return _SMALL_SEGMENT if pool[1] else _LARGE_SEGMENT


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit
