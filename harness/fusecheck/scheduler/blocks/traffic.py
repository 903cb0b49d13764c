"""The bytes that a kernel has to move."""

from collections import Counter
from collections.abc import Collection, Sequence

import sympy
from torch._inductor.virtualized import V

from .program import WORKSPACE, dtype_of, estimate
from .trace import Nest


def traffic(nests: Sequence[Nest], stored: Collection[str]) -> Counter[str]:
    """The bytes of each buffer that one kernel for `nests` has to read or write."""
    produced = {nest.store.buffer for nest in nests}
    parts = {
        (
            access.buffer,
            access.index.xreplace(dict.fromkeys(nest.sizes, 0)),
            elements_of(nest, access.axes),
        )
        for nest in nests
        for access in (*nest.loads, nest.store)
        if access.buffer in stored or access.buffer not in produced | {WORKSPACE}
    }
    elements: Counter[str] = Counter()
    for buffer, _, count in parts:
        elements[buffer] += count
    return Counter(
        {
            name: min(count, _length(name)) * dtype_of(name).itemsize
            for name, count in elements.items()
        }
    )


def elements_of(nest: Nest, loops: Collection[sympy.Symbol]) -> int:
    return estimate(sympy.prod(nest.sizes[loop] for loop in loops))


def _length(buffer: str) -> int:
    return estimate(V.graph.get_numel(V.graph.scheduler.mutation_real_name.get(buffer, buffer)))
