"""The list of fixes, and choosing among them."""

import importlib
from collections.abc import Iterable
from dataclasses import dataclass

from . import releases
from .patches import DryRun, Patches


@dataclass(frozen=True)
class Fix:
    name: str
    """Also the name of the module that implements it."""
    purpose: str
    """`correctness`, `memory` or `speed`."""
    defect: str
    first: tuple[int, int] | None = None
    """The release that brought the defect, unless it is older than all that we support."""
    last: tuple[int, int] | None = None
    """The last release with the defect, unless the newest still has it."""

    def is_needed(self) -> bool:
        release = releases.running()
        return (self.first or release) <= release <= (self.last or release)

    def install(self, patches: Patches) -> None:
        """Raises ImportError or AttributeError if this torch needs the fix but lacks its hook."""
        if self.is_needed():
            importlib.import_module(f"{__package__}.fixes.{self.name}").install(patches)


Fixes = tuple[Fix, ...]
FIXES = (
    Fix(
        "symbolic_rows",
        "speed",
        "a reduction and its pointwise consumer stay apart over rows such as `tokens // 4`",
    ),
    Fix(
        "cancelled_sizes",
        "speed",
        "a view of gathered rows gets a size such as `64*(n//4) // n`, which keeps its users apart",
    ),
    Fix(
        "async_tp_gathers",
        "speed",
        "async TP misses an all-gather that reaches its matmuls through a view, as at batch 1",
    ),
    Fix(
        "async_tp_groups",
        "speed",
        "async TP does nothing unless the deprecated `enable_symm_mem_for_group` was called",
        first=(2, 11),
        last=(2, 14),
    ),
    Fix(
        "buffer_reuse",
        "memory",
        "an op that mutates several inputs keeps all of them from being reused",
        last=(2, 8),
    ),
    Fix(
        "combo_devices",
        "correctness",
        "combo kernels fail to compile with ops on the CPU or on several devices",
        last=(2, 9),
    ),
    Fix(
        "combo_constants",
        "correctness",
        "Triton rejects a combo kernel with an argument that equals 1",
        last=(2, 9),
    ),
    Fix(
        "combo_bounded_reductions",
        "correctness",
        "a combo kernel fails to compile with a reduction of dynamic but bounded width",
        last=(2, 13),
    ),
    Fix(
        "foreach_loop_order",
        "correctness",
        "foreach ops with reductions between them fail to compile",
        last=(2, 11),
    ),
    Fix(
        "mix_order_results",
        "correctness",
        "a mix-order reduction's column results are misread, misshapen or never stored",
        first=(2, 10),
    ),
    Fix(
        "mix_order_tail_rows",
        "correctness",
        "a mix-order reduction adds rows beyond the last one to its column results",
        first=(2, 10),
        last=(2, 14),
    ),
    Fix(
        "dropped_copies",
        "correctness",
        "a copy is dropped, so that an in-place op reads the memory that it overwrites",
    ),
    Fix(
        "updated_inputs",
        "correctness",
        "a write to a copy of an input, after a custom op has updated it, lands in the input",
        first=(2, 16),
    ),
    Fix(
        "retyped_scatters",
        "correctness",
        "a write through a view in another dtype converts the values instead of storing their bits",
        first=(2, 13),
    ),
    Fix(
        "scatter_through_views",
        "memory",
        "a write through a view of an input copies the whole input out and back",
    ),
    Fix(
        "running_sums",
        "memory",
        "a running sum is put off to one kernel, which keeps all its terms alive",
    ),
    Fix(
        "copied_slices",
        "correctness",
        "a mutating custom op gets a copy of a tensor's start, not of the slice that was cloned",
    ),
    Fix(
        "foreach_stale_reads",
        "correctness",
        "a value computed from a tensor sees a later in-place foreach op's write",
    ),
    Fix(
        "permuted_overwrites",
        "correctness",
        "a kernel overwrites a tensor while it reads it through another index",
    ),
    Fix(
        "aliased_results",
        "correctness",
        "a result is built in an input's memory, and changes with that input",
    ),
    Fix(
        "narrow_indices",
        "correctness",
        "index arithmetic overflows 32 bits where the program's does not",
    ),
    Fix(
        "custom_collectives",
        "correctness",
        "a collective overtakes a custom op that communicates",
    ),
    Fix(
        "self_copies",
        "correctness",
        "a custom op that fills new buffers of dynamic size fails to compile",
    ),
    Fix(
        "equal_sizes",
        "correctness",
        "a norm over `batch * (length + 1)` rows fails to compile",
    ),
    Fix(
        "nested_divisions",
        "correctness",
        "a kernel whose index has a division within a division fails to compile",
    ),
    Fix(
        "chunked_writes",
        "memory",
        "writes into a buffer's slices are put off to one kernel, which keeps all chunks alive",
    ),
    Fix(
        "nested_reductions",
        "speed",
        "a norm or pointwise op and the group quantisation or rotation after it stay apart",
    ),
    Fix(
        "mix_order_shapes",
        "speed",
        "a norm's backward reads its inputs twice unless it has many more rows than columns",
    ),
    Fix(
        "rows_in_registers",
        "speed",
        "a row that would fit in registers is read again after each reduction",
    ),
)


def choose(names: str | Iterable[str] | None) -> Fixes:
    """The fixes with these names or purposes, in the order of installation. None means all."""
    if names is None:
        return FIXES
    wanted = {names} if isinstance(names, str) else set(names)
    known = [*(fix.name for fix in FIXES), "correctness", "memory", "speed"]
    if unknown := wanted.difference(known):
        raise ValueError(f"no fix is called {min(unknown)!r}; choose from {', '.join(known)}")
    return tuple(fix for fix in FIXES if wanted & {fix.name, fix.purpose})


def statuses() -> list[tuple[Fix, str]]:
    """Each fix with its status on this torch: `active`, `not needed` or `hook missing`."""
    return [(fix, _status(fix)) for fix in FIXES]


def _status(fix: Fix) -> str:
    try:
        fix.install(DryRun())
    except (ImportError, AttributeError):
        return "hook missing"
    return "active" if fix.is_needed() else "not needed"
