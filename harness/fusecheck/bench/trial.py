"""What a benchmark is asked to time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..common import secrets
from ..common.errors import UsageError
from ..scheduler.registry import FIXES, choose
from ..workload.job import Job
from .results import Row


@dataclass(frozen=True)
class Trial:
    """One workload at one size."""

    workload: str
    params: Mapping[str, Any] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    also: Mapping[str, Any] = field(default_factory=dict)
    """Inductor options, or a `mode`. Stock with each is a further contender."""
    phases: Sequence[str] = ("forward", "backward")
    without: Sequence[str] = ()
    """Fixes or purposes. The fixed scheduler without each is a further contender."""
    timing_only: bool = False
    """Without eager, the comparison with it, and empty caches."""
    empty_caches: bool = False
    """Even if `timing_only`, so that compile times can be compared."""
    fixed_first: bool = False
    """Whoever compiles first fills the process's own caches for the others."""

    def entries(self) -> dict[str, tuple[Job, list[str]]]:
        """For each contender that Inductor compiles, its job and its fixes."""

        def job(config: Mapping[str, Any]) -> Job:
            return Job.of(self.workload, self.params, {**self.config, **config}, 1, "stock")

        def fixes(left_out: Sequence[str]) -> list[str]:
            try:
                return [fix.name for fix in FIXES if fix not in choose(left_out)]
            except ValueError as error:
                raise UsageError(str(error)) from None

        entries = {
            **{f"{name}={x}": (job(_options(name, x)), []) for name, x in self.also.items()},
            "stock": (job({}), []),
            **{f"without {name}": (job({}), fixes([name])) for name in self.without},
            "fixed": (job({}), fixes([])),
        }
        return dict(reversed(entries.items())) if self.fixed_first else entries

    def row(self, phase: str) -> Row:
        found = secrets.find([f"{name}={value!r}" for name, value in self.params.items()])
        params = {
            name: secrets.hide(value, found) if isinstance(value, str) else value
            for name, value in self.params.items()
        }
        return Row(self.workload.rpartition(":")[2], params, phase)

    def failure(self, reason: str) -> Row:
        return replace(self.row(self.phases[0]), problems={"fixed": reason})


def _options(name: str, value: Any) -> dict[str, Any]:
    if name != "mode":
        return {name: value}
    # Every contender is timed in a CUDA graph, so the other modes would change nothing.
    if value not in ("max-autotune", "max-autotune-no-cudagraphs"):
        raise UsageError(f"the only mode that a benchmark can add is max-autotune, not {value!r}")
    return {"max_autotune": True, "coordinate_descent_tuning": True}
