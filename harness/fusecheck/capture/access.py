"""How a kernel goes through memory: in how many passes, and whether its accesses are adjacent."""

import re
from collections.abc import Iterator
from typing import Any

import sympy
from torch._inductor.virtualized import V

from .schedule import ScheduledLaunch
from .sizes import Sizes

_SMALL = 8
"""An access does not count if the kernel's largest is over this many times its size."""
_SECTOR_BYTES = 32
_BRANCH = re.compile(r"(el)?if (pid|.*num_xblocks)")
_ENDS_OF_A_ROW = "tl.range(0, 1):"
"""A block kernel's step for what lies outside whole vectors."""


def passes_in(code: str) -> int:
    """Count a kernel's innermost loops that load.

    In a combo kernel, the branch with most counts.
    """
    branches, unread = [0], None
    for line in code.rpartition("@triton.jit")[2].split("\n"):
        text, depth = line.lstrip(), len(line) - len(line.lstrip())
        if text.startswith("for ") and not text.endswith(_ENDS_OF_A_ROW):
            unread = depth
        elif text and unread is not None and (depth <= unread or "tl.load(" in text):
            branches[-1] += depth > unread
            unread = None
        branches += [0] * bool(_BRANCH.match(text))
    return max(1, *branches)


def access_patterns(step: ScheduledLaunch, sizes: Sizes) -> list[str]:
    """`strided` if no loop steps through adjacent elements, `transposed` if different loops do."""
    loops = [list(_accesses(node, step, sizes)) for node in step.nodes if hasattr(node, "_body")]
    largest = max((size for accesses in loops for size, _, _ in accesses), default=0)
    found = set()
    for accesses in loops:
        large = [(loop, stride) for size, loop, stride in accesses if size * _SMALL >= largest]
        if any(stride > 1 for _, stride in large):
            found.add("strided")
        if len({loop for loop, stride in large if stride == 1}) > 1:
            found.add("transposed")
    return sorted(found)


def _accesses(node: Any, step: ScheduledLaunch, sizes: Sizes) -> Iterator[tuple[int, Any, int]]:
    """For each load and store: its bytes, the loop with the shortest stride, and that stride."""
    body = node._body
    lengths = {loop: sizes.number(length) for loop, length in body.var_ranges.items()}
    for kind, entries in body.memory_usage.items():
        for entry in entries if kind.name in ("LOAD", "STORE") else ():
            if entry.buffer_name in step.graph.removed_buffers:
                continue
            index = body.indexing_exprs[entry.index_name]
            if any(symbol.name.startswith(("indirect", "tmp")) for symbol in index.free_symbols):
                continue  # The data decides this access's stride.
            strides = sizes.strides(index, tuple(loop for loop in lengths if lengths[loop] > 1))
            if strides:
                loop = min(strides, key=strides.__getitem__)
                size = V.graph.get_dtype(entry.buffer_name).itemsize
                size *= int(sympy.prod(lengths[each] for each in strides))
                if size > _SECTOR_BYTES:
                    yield size, loop, strides[loop]
