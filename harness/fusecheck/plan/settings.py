"""How the settings of two plans differ, and asking a rank for other ones."""

from dataclasses import dataclass

from .model import Settings
from .plan import Plan

OVERRIDES = FORCED_OPTIONS, SKIPPED_PASSES, FIXES = (
    "fusecheck.forced_options",
    "fusecheck.skipped_passes",
    "fusecheck.fixes",
)
"""These keys are given among Inductor's options, and win over what the user's code sets."""
PARAMETER, OPTION, PASS, FIX = "parameter", "option", "pass", "fix"
ON, OFF = "on", "off"


@dataclass(frozen=True)
class Setting:
    """A setting that differs between two plans."""

    kind: str
    name: str
    before: str
    after: str
    """The two values, as Python literals where possible. A pass or a fix is `ON` or `OFF`."""

    def __str__(self) -> str:
        if self.kind in (PASS, FIX):
            return f"the {self.kind} {self.name} is {self.after}"
        return f"the {self.kind} {self.name} is {self.after}, not {self.before}"


def differing_settings(before: Plan, after: Plan) -> list[Setting]:
    """The settings that differ, or none if a plan does not tell. Only fixes that acted count."""
    old, new = settings_of(before), settings_of(after)
    if old is None or new is None:
        return []
    defaults = old.defaults | new.defaults
    values = ((x, old.options.get(x, y), new.options.get(x, y)) for x, y in defaults.items())
    found = [Setting(OPTION, name, was, now) for name, was, now in values if was != now]
    found += _switched(PASS, old.passes, new.passes)
    acted = {*old.fixes_that_acted, *new.fixes_that_acted}
    return found + [x for x in _switched(FIX, old.fixes, new.fixes) if x.name in acted]


def _switched(kind: str, old: list[str], new: list[str]) -> list[Setting]:
    dropped = [Setting(kind, name, ON, OFF) for name in old if name not in new]
    return dropped + [Setting(kind, name, OFF, ON) for name in new if name not in old]


def settings_of(plan: Plan) -> Settings | None:
    """The settings of all of the plan's ranks together."""
    if not (ranks := [rank.settings for rank in plan.ranks if rank.settings]):
        return None
    return Settings(
        {name: value for x in ranks for name, value in x.options.items()},
        {name: value for x in ranks for name, value in x.defaults.items()},
        [*dict.fromkeys(name for x in ranks for name in x.passes)],
        [*dict.fromkeys(name for x in ranks for name in x.fixes)],
        [*dict.fromkeys(name for x in ranks for name in x.fixes_that_acted)],
    )
