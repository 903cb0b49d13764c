"""The list of fixes with the torch releases that each applies to, and choosing among them."""

import ast
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..common.releases import Release, running

PURPOSES = "correctness", "memory", "speed"
"""The purposes of fixes, the most important first."""
_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Fix:
    name: str
    """The fix's name, which is also that of the module that implements it."""
    purpose: str
    """`correctness`, `memory` or `speed`."""
    first: Release | None = None
    """The release that brought the defect, unless it is older than all that we support."""
    last: Release | None = None
    """The last release with the defect, unless the newest still has it."""

    @property
    def module(self) -> str:
        packages = _files()[self.name].relative_to(_HERE).parts[:-1]
        return ".".join([str(__package__), *packages, self.name])

    @property
    def explanation(self) -> str:
        """The module's docstring. It is parsed, since the module may not import on this torch."""
        source = _files()[self.name].read_bytes()
        return ast.get_docstring(ast.parse(source)) or ""

    @property
    def defect(self) -> str:
        summary = self.explanation.partition(".\n")[0]
        return summary[0].lower() + summary[1:]

    def is_needed(self) -> bool:
        release = running()
        return (self.first or release) <= release <= (self.last or release)


@functools.cache
def _files() -> dict[str, Path]:
    return {path.stem: path for path in _HERE.rglob("*.py")}


Fixes = tuple[Fix, ...]
FIXES = (
    Fix("symbolic_rows", "speed"),
    Fix("cancelled_sizes", "speed"),
    Fix("async_tp_gathers", "speed"),
    Fix("async_tp_groups", "speed", first=(2, 11), last=(2, 14)),
    Fix("written_overlap", "speed"),
    Fix("buffer_reuse", "memory", last=(2, 8)),
    Fix("combo_devices", "correctness", last=(2, 9)),
    Fix("combo_constants", "correctness", last=(2, 9)),
    Fix("combo_bounded_reductions", "correctness", last=(2, 13)),
    Fix("foreach_loop_order", "correctness", last=(2, 11)),
    Fix("mix_order_results", "correctness", first=(2, 10)),
    Fix("mix_order_tail_rows", "correctness", first=(2, 10), last=(2, 14)),
    Fix("dropped_copies", "correctness"),
    Fix("updated_inputs", "correctness", first=(2, 16)),
    Fix("retyped_scatters", "correctness", first=(2, 13)),
    Fix("scatter_through_views", "memory"),
    Fix("running_sums", "memory"),
    Fix("peak_order", "memory"),
    Fix("idle_buffers", "memory", first=(2, 9)),
    Fix("copied_slices", "correctness"),
    Fix("foreach_stale_reads", "correctness"),
    Fix("permuted_overwrites", "correctness"),
    Fix("aliased_results", "correctness"),
    Fix("narrow_indices", "correctness"),
    Fix("custom_collectives", "correctness"),
    Fix("self_copies", "correctness"),
    Fix("equal_sizes", "correctness"),
    Fix("nested_divisions", "correctness"),
    Fix("shared_storage", "correctness"),
    Fix("unsettled_views", "correctness", first=(2, 10)),
    Fix("expanded_targets", "correctness"),
    Fix("foreach_self_reads", "correctness"),
    Fix("stale_floats", "correctness"),
    Fix("unbound_slices", "correctness", first=(2, 10)),
    Fix("pool_gradients", "correctness"),
    Fix("chunked_writes", "memory"),
    Fix("chunked_loss", "memory", first=(2, 11)),
    Fix("embedding_gradients", "speed"),
    Fix("half_atomics", "speed"),
    Fix("crowded_atomics", "speed"),
    Fix("repeated_heads", "speed"),
    Fix("pool_offsets", "speed"),
    Fix("joined_in_place", "speed"),
    Fix("small_top_k", "speed"),
    Fix("nested_reductions", "speed"),
    Fix("mix_order_shapes", "speed"),
    Fix("repeated_functions", "speed"),
    Fix("rows_in_registers", "speed"),
    Fix("short_rows", "speed"),
    Fix("long_rows", "speed"),
    Fix("tiled_casts", "speed"),
    Fix("few_token_matmuls", "speed"),
    Fix("shared_launches", "speed"),
)
BY_NAME = {fix.name: fix for fix in FIXES}


def choose(names: str | Iterable[str] | None) -> Fixes:
    """The fixes with these names or purposes. None means all."""
    if names is None:
        return FIXES
    wanted = {names} if isinstance(names, str) else set(names)
    known = [*(fix.name for fix in FIXES), *PURPOSES]
    if unknown := wanted.difference(known):
        raise ValueError(f"no fix is called {min(unknown)!r}; choose from {', '.join(known)}")
    return tuple(fix for fix in FIXES if wanted & {fix.name, fix.purpose})
