"""One launch, in a graph or outside the graphs, with all that decides its speed."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from . import filecheck

KERNEL_KINDS = ("pointwise", "reduction", "mix_order", "combo", "template", "cpp")
CALL_KINDS = ("extern", "collective")

ATOMICS, UNALIGNED, SYNCS = "atomics", "unaligned", "blocks the host"
PAGEABLE, REPLAYED, NO_KERNEL = "pageable", "in a CUDA graph", "no kernel"
TRAITS = ATOMICS, UNALIGNED, SYNCS, PAGEABLE, REPLAYED, NO_KERNEL

OUTSIDE, FOR_A_GRADIENT = "it is outside torch.compile", "it stores or reduces a gradient"
OF_EAGER_CODE = "it is the backward of eager code"
ROUTINE_REASONS = "", OUTSIDE, FOR_A_GRADIENT
"""The reasons for running in eager in which Dynamo has no part."""

_COPIES = {"copy", "copy_", "clone", "contiguous", "to_gpu", "to_host", "_foreach_copy_"}
_MATMUL = re.compile(r"(^|_)((b|add|baddb)?mm|matmul|gemm|linear)(_|$)")
_LIBRARY = re.compile(r"convolution|attention|_rnn")


@dataclass
class Operand:
    """A tensor that a call takes."""

    size: str
    """The shape as text, with letters for dynamic sizes: `n x 4096`."""
    layout: str = ""
    """`transposed`, `channels_last` or `strided`. Empty if its last dimension is adjacent."""
    shape: list[int] = field(default_factory=list)
    dtype: str = ""

    def __str__(self) -> str:
        return f"{self.size} {self.layout}".strip()


@dataclass
class Launch:
    """One generated kernel, or one call to a library or a collective."""

    kind: str
    ops: list[str]
    bytes: int
    size: str = ""
    """A kernel's loops or a call's result, with letters for dynamic sizes: `n//4 x 8192`."""
    name: str = ""
    code: str = field(default="", repr=False)
    computes: list[int] = field(default_factory=list, repr=False)
    """The ops that it computes, as positions in `Graph.dataflow`."""
    group: list[int] | None = None
    """The ranks that take part in a collective."""
    registers: int | None = None
    """The registers of each thread, if the kernel was compiled with `compile_kernels`."""
    spills: int | None = None
    dtypes: list[str] | None = None
    """The dtypes that it reads, computes in or writes. None in a log, and in a plan of format 1."""
    passes: int = 1
    """How often a reduction goes through its row."""
    access: list[str] = field(default_factory=list)
    """Has `strided` or `transposed` if a kernel's large accesses are so."""
    reduce_op: str | None = None
    wait: int | None = None
    """For an asynchronous collective, the position of the first launch after its wait."""
    untouched_bytes: int = field(default=0, repr=False)
    """The rest of a buffer whose slice it writes. Older formats count that in `bytes`."""
    microseconds: float | None = None
    """The estimated time of a generated GPU kernel. A call has none."""
    work: dict[str, Any] | None = field(default=None, repr=False)
    """The fields of the `Work` from which the time is estimated."""
    operands: list[Operand] = field(default_factory=list, repr=False)
    """The tensors that a call takes, unless it works element by element."""
    arguments: dict[str, str] = field(default_factory=dict)
    """The arguments and settings that choose a library's kernel, or a template's tiles."""
    traits: list[str] = field(default_factory=list)
    """Some of `TRAITS`, in their order."""
    arithmetic: int | None = None
    """A generated GPU kernel's simple instructions for each element, roughly."""
    source: str | None = field(default=None, repr=False)
    reason: str = field(default="", repr=False)
    """For a launch outside the graphs: the user's line, and why it was not compiled."""
    computes_addresses: bool = field(default=False, repr=False)
    """True for an eager op that cannot use vectors, since its tensors have gaps or differ."""
    peer: int | None = None
    """The rank at the other end of a send or a receive."""

    @property
    def is_kernel(self) -> bool:
        return self.kind in KERNEL_KINDS

    @property
    def is_matmul(self) -> bool:
        return any(_MATMUL.search(op) for op in self.ops)

    @property
    def is_heavy(self) -> bool:
        """Whether it is a matmul, a convolution or attention, which can hide a collective."""
        return self.is_matmul or any(_LIBRARY.search(op) for op in self.ops)

    @property
    def is_copy(self) -> bool:
        """Whether it only moves elements, and computes nothing."""
        return self.kind == "copy" or _COPIES.issuperset(self.ops)

    @property
    def is_async_tp(self) -> bool:
        return self.kind == "collective" and self.is_matmul

    def add_trait(self, trait: str, holds: object = True) -> None:
        if holds:
            self.traits = [each for each in TRAITS if each == trait or each in self.traits]

    def without_arguments(self) -> "Launch":
        """A copy with only what golden format 4 and Plan format 2 hold."""
        return replace(self, operands=[], arguments={}, traits=[], arithmetic=None)

    def __str__(self) -> str:
        return f"{self.kind} [{self.size}] {', '.join(self.ops)}"

    def assert_code(self, checks: Any) -> None:
        """Match FileCheck directives against this kernel's source, or this call's line."""
        __tracebackhide__ = True
        if problem := filecheck.mismatch(checks, self.code):
            raise AssertionError(f"in the code of {self}: {problem}")
