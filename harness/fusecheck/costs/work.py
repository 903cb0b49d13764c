"""What a kernel has to do, as plain numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

_AMOUNTS = (
    *("elements", "rows", "read", "written", "reread", "transposed", "narrow", "vector_bytes"),
    *("scalars", "scattered", "partial_stores", "atomics", "collisions", "half_collisions"),
)


@dataclass
class Work:
    kind: str
    """Inductor's `pointwise`, `rows`, `columns`, `scan` or `mix_order`, or our `block`."""
    elements: float = 0
    """The points of its loops."""
    rows: float = 0
    """The parts that can run side by side: a reduction's results, or a block kernel's programs."""
    read: float = 0
    written: float = 0
    """Bytes, each once, in whole sectors."""
    reread: float = 0
    """Bytes that later passes over a row load again."""
    transposed: float = 0
    """Bytes that are adjacent along another loop than the kernel's fastest."""
    narrow: float = 0
    """Bytes that a program moves as it walks down a few columns, which DRAM serves badly."""
    straddling: float = 0
    """Bytes that Inductor's loop stores as vectors in rows that do not begin on a cache line."""
    vector_bytes: float = 0
    """What its loads and stores ask of L1 and L2, where they can be vectors."""
    scalars: float = 0
    """The elements that are loaded or stored one by one."""
    scattered: float = 0
    """Those of them that each lie in another sector."""
    partial_stores: float = 0
    """Elements that are each stored into a sector of their own, which L2 must merge."""
    atomics: float = 0
    collisions: float = 0
    """Atomic adds into a buffer that is much smaller than their number."""
    half_collisions: float = 0
    """Those of 16 bits that are not vectors. Each is a compare-and-swap loop."""
    ops: dict[str, float] = field(default_factory=dict)
    """For each op, the elements that it is computed for. `index_div` takes an index apart."""
    warps: int = 0
    registers: float = 0
    """For a block kernel: the warps of a program, and the registers of a thread's data."""
    steps: float = 1
    """How often a block kernel's program goes round its loop."""
    is_pipelined: bool = False
    tokens: int = 0
    depth: float = 0
    shared: int = 0
    early_steps: int = 0
    """For a matmul of few tokens: their number, the bytes of weights that one column of a program
    takes, a program's shared memory, and its steps through the tokens before any weight."""

    def count(self, op: str, elements: float) -> None:
        self.ops[op] = self.ops.get(op, 0) + elements


def side_by_side(works: Sequence[Work]) -> Work:
    """The total work of block kernels that share a launch."""
    total = replace(works[0], ops=dict(works[0].ops))
    for work in works[1:]:
        for name in _AMOUNTS:
            setattr(total, name, getattr(total, name) + getattr(work, name))
        for name in ("registers", "shared", "depth"):
            setattr(total, name, max(getattr(total, name), getattr(work, name)))
        for op, elements in work.ops.items():
            total.count(op, elements)
    return total


def scaled(work: Work, factor: float) -> Work:
    """The same kernel on more rows, or on fewer."""
    amounts = {name: getattr(work, name) * factor for name in (*_AMOUNTS, "straddling")}
    amounts["rows"] = max(1, amounts["rows"])
    return replace(work, ops={op: x * factor for op, x in work.ops.items()}, **amounts)
