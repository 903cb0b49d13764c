"""The list of fixes, and choosing among them."""

import importlib
from collections.abc import Iterable
from dataclasses import dataclass

from .patches import Patches


@dataclass(frozen=True)
class Fix:
    name: str
    """Also the name of the module that implements it."""
    purpose: str
    """`correctness`, `memory` or `speed`."""
    defect: str

    def install(self, patches: Patches) -> None:
        importlib.import_module(f"{__package__}.fixes.{self.name}").install(patches)


FIXES = (
    Fix(
        "symbolic_rows",
        "speed",
        "a reduction and its pointwise consumer stay apart over rows such as `tokens // 4`",
    ),
)


def choose(names: str | Iterable[str] | None) -> tuple[Fix, ...]:
    """The fixes with these names or purposes, in the order of installation. None means all."""
    if names is None:
        return FIXES
    wanted = {names} if isinstance(names, str) else set(names)
    known = [*(fix.name for fix in FIXES), "correctness", "memory", "speed"]
    if unknown := wanted.difference(known):
        raise ValueError(f"no fix is called {min(unknown)!r}; choose from {', '.join(known)}")
    return tuple(fix for fix in FIXES if wanted & {fix.name, fix.purpose})
