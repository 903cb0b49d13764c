"""A kernel overwrites a tensor while it reads it through another index.

Defect: `x.copy_(x.t().clone())` on an input is silently wrong: one kernel reads `x[j, i]` while it
writes `x[i, j]`. So is `x[rows] = y; x.copy_(x + x.flip(0))`, and any other shift, gather or
broadcast in the flip's place.

Cause: the write's wait for the read is dropped as redundant, since it waits for the reader's result
anyway, or is lost when the buffer is renamed by an earlier write. Nothing looks at the read again.

Fix: keep a kernel from overwriting what it still reads through another index.

Safe because: it only refuses a fusion, and only one in which a buffer would be overwritten while
other elements of it are read.

Upstream: pytorch#198270.
"""

from types import SimpleNamespace
from typing import Any

import sympy
from torch._inductor.dependencies import MemoryDep
from torch._inductor.scheduler import WhyNoFuse
from torch._inductor.virtualized import V

from ...compat.protocols import Dep, Schedule, Snode
from ...failures import fired
from ...fx import are_apart


def unless_it_races(can_fuse: bool, scheduler: Schedule, first: Snode, second: Snode) -> bool:
    if not can_fuse:
        return False
    real_name = scheduler.mutation_real_name
    for write in second.read_writes.writes:
        for read in first.read_writes.reads if write.name in real_name else ():
            if real_name.get(read.name, read.name) == real_name[write.name] and _races(read, write):
                fired(__name__)
                WhyNoFuse(first, second)("memory deps did not match: it overwrites what is read")
                return False
    return True


def _races(read: Dep, write: Dep) -> bool:
    if not isinstance(read, MemoryDep) or not isinstance(write, MemoryDep):
        return False  # One example is an earlier write's dependency on the whole buffer.
    if read.is_indirect() or write.is_indirect():
        return True
    one, other = read.normalize(), write.normalize()
    if (one.index, one.size) == (other.index, other.size):
        return False
    regions = _region(read), _region(write)
    return None in regions or not are_apart(*regions)


def _region(dep: Dep) -> Any:
    """The elements that an access touches, laid out as a view, if its index is linear."""
    offset = dep.index.xreplace(dict.fromkeys(dep.var_names, sympy.S.Zero))
    strides = [dep.index.coeff(name) for name in dep.var_names]
    linear = sum(
        (stride * name for stride, name in zip(strides, dep.var_names, strict=True)), offset
    )
    if sympy.expand(dep.index - linear) != 0 or any(x.has(*dep.var_names) for x in strides):
        return None
    for stride, size in zip(strides, dep.size, strict=True):
        if stride.is_negative:
            offset += stride * (size - 1)
        elif not stride.is_nonnegative:
            return None

    def number(size: sympy.Expr) -> Any:
        shape_env = V.graph.sizevars.shape_env
        return int(size) if size.is_Integer else shape_env.create_symintnode(size, hint=None)

    return SimpleNamespace(
        shape=[number(sympy.sympify(size)) for size in dep.size],
        stride=lambda: [number(abs(stride)) for stride in strides],
        storage_offset=lambda: number(offset),
        itemsize=1,
    )
