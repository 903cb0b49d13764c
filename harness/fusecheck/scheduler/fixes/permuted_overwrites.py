"""Keep a tensor's transposed copy out of the kernel that writes it back.

Defect: `x.copy_(x.t().clone())` on an input is silently wrong: one kernel reads `x[j, i]` while it
writes `x[i, j]` (torch 2.10 to 2.16).

Cause: the write's wait for the read is dropped as redundant, since it waits for the copy anyway.
Loop reordering then lines the copy up with the write, and nothing looks at the read again.

Safe because: it only refuses a fusion, and only one in which the same elements of one buffer would
be read in one order and overwritten in another.
"""

from collections.abc import Callable
from typing import Any

from torch._inductor.dependencies import MemoryDep
from torch._inductor.scheduler import Scheduler, WhyNoFuse

from ..patches import Patches


def install(patches: Patches) -> None:
    patches.wrap(Scheduler, "can_fuse_vertical", _unless_it_races)


def _unless_it_races(
    stock: Callable[..., bool], scheduler: Any, first: Any, second: Any, *args: Any, **kwargs: Any
) -> bool:
    if not stock(scheduler, first, second, *args, **kwargs):
        return False
    real_name = scheduler.mutation_real_name
    for write in second.read_writes.writes:
        for read in first.read_writes.reads if write.name in real_name else ():
            if real_name.get(read.name, read.name) == real_name[write.name] and _is_permuted(
                read, write
            ):
                WhyNoFuse(first, second)("memory deps did not match: it overwrites what is read")
                return False
    return True


def _is_permuted(read: Any, write: Any) -> bool:
    if not all(isinstance(dep, MemoryDep) and not dep.is_indirect() for dep in (read, write)):
        return False

    def same(one: Any, other: Any) -> bool:
        return (one.index, one.size) == (other.index, other.size)

    same_elements = same(read.normalize_with_stride_order(), write.normalize_with_stride_order())
    return same_elements and not same(read.normalize(), write.normalize())
