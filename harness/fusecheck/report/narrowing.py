"""Finding, by recompiling, the fewest of the settings that differ which still make a change."""

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..common.errors import FusecheckError
from ..plan import Plan
from ..plan.change import SETBACK
from ..plan.memory import NOISE
from ..plan.settings import (
    FIX,
    FIXES,
    FORCED_OPTIONS,
    OFF,
    ON,
    OPTION,
    PASS,
    SKIPPED_PASSES,
    Setting,
    differing_settings,
    settings_of,
)
from .diff import Diff, diff
from .parameters import Parameters
from .settings import Narrowed

BEFORE, AFTER = 0, 1
Compile = Callable[[int, Mapping[str, Any] | None, dict[str, Any]], Plan]
"""Takes a side, its parameters if they are to be others, and further options."""
Chosen = tuple[Setting, ...]
_MOST_TRIALS, _MOST_OF_IT = 40, 0.8


class _OutOfTrials(Exception):
    pass


def narrow(whole: Diff, compile: Compile, parameters: Parameters, is_same_code: bool) -> Narrowed:
    """`is_same_code` says that the sides differ in nothing but their settings and parameters."""
    found = Narrowed([*parameters.settings, *differing_settings(whole.before, whole.after)])
    if len(found.settings) == 1 and is_same_code:
        found.sets = [found.settings]
    elif found.settings:
        try:
            _Narrowing(whole, compile, parameters, found).run()
        except _OutOfTrials:
            found.sets, found.doubt = (
                None,
                f"{_MOST_TRIALS} trials did not tell which of them matter",
            )
    return found


@dataclass
class _Narrowing:
    whole: Diff
    compile: Compile
    parameters: Parameters
    found: Narrowed
    plans: dict[str, Plan | None] = field(default_factory=dict)

    def run(self) -> None:
        """Parameters come first, since a workload may derive its other settings from them."""
        given, params, after = self.parameters.settings, None, self.whole.after
        if given:

            def with_only(chosen: Chosen) -> Plan | None:
                is_all = len(chosen) == len(given)
                return (
                    self.whole.after if is_all else self._try(AFTER, self.parameters.of(chosen), {})
                )

            given = self._smallest_sets(given, with_only)[0]
            params, after = self.parameters.of(given), with_only(tuple(given)) or after
        settings = differing_settings(self.whole.before, after)
        side = self._side_to_change(settings, after)
        usable = [x for x in settings if _can_be_set(x, side)]
        self.found.untried = [x for x in settings if x not in usable]

        def with_settings(chosen: Chosen) -> Plan | None:
            if side == BEFORE and not chosen:
                return self.whole.before
            if side == AFTER and len(chosen) == len(usable) and all(x.kind != FIX for x in usable):
                return after
            overrides = _overrides(usable, chosen, side, (self.whole.before, after))
            return self._try(side, params if side == AFTER else None, overrides)

        if not self._shows(with_settings(tuple(usable))):
            self.found.doubt = "set one by one, all of them together do not make the change"
            return
        self.found.sets = [[*given, *each] for each in self._smallest_sets(usable, with_settings)]

    def _side_to_change(self, settings: Sequence[Setting], after: Plan) -> int:
        """A pass that is gone cannot be put back, but it can be taken from the other side."""
        if all(_can_be_set(x, AFTER) for x in settings):
            return AFTER
        usable = [x for x in settings if _can_be_set(x, BEFORE)]
        overrides = _overrides(usable, usable, BEFORE, (self.whole.before, after))
        return BEFORE if usable and self._shows(self._try(BEFORE, None, overrides)) else AFTER

    def _smallest_sets(
        self, settings: Sequence[Setting], plan_with: Callable[[Chosen], Plan | None]
    ) -> list[list[Setting]]:
        """All of `settings` make the change. If those outside a set do too, they hold another."""

        def shows(chosen: Sequence[Setting]) -> bool:
            return self._shows(plan_with(tuple(x for x in settings if x in chosen)))

        if shows(()):
            return [[]]
        sets, rest = list[list[Setting]](), [*settings]
        while not sets or (rest and shows(rest)):
            needed = _needed([], rest, shows)
            sets.append(needed if shows(needed) else rest)
            rest = [x for x in rest if x not in sets[-1]]
        return sorted(sets, key=len)

    def _try(
        self, side: int, params: Mapping[str, Any] | None, more: dict[str, Any]
    ) -> Plan | None:
        if (key := repr((side, params, more))) not in self.plans:
            if self.found.trials == _MOST_TRIALS:
                raise _OutOfTrials
            self.found.trials += 1
            try:
                self.plans[key] = self.compile(side, params, more)
            except FusecheckError:  # Some settings work only together.
                self.plans[key] = None
                self.found.failed += 1
        return self.plans[key]

    def _shows(self, plan: Plan | None) -> bool:
        if plan is None or plan is self.whole.before:
            return False
        try:
            return plan is self.whole.after or _resembles(diff(self.whole.before, plan), self.whole)
        except FusecheckError:
            return False


def _needed(
    given: list[Setting], candidates: list[Setting], shows: Callable[[list[Setting]], bool]
) -> list[Setting]:
    """Those of `candidates` that `given` lacks to make the change. This is Junker's QuickXplain."""
    if len(candidates) == 1:
        return candidates
    first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
    of_second = [] if shows(given + first) else _needed(given + first, second, shows)
    is_enough = of_second and shows(given + of_second)
    return ([] if is_enough else _needed(given + of_second, first, shows)) + of_second


def _resembles(part: Diff, whole: Diff) -> bool:
    """Whether it has the same verdict for the same rules, and most of the time and the memory."""
    if whole.verdict == "neutral":
        return {x.summary for x in whole.changes} <= {x.summary for x in part.changes}
    if part.verdict != whole.verdict or not _rules(whole) <= _rules(part):
        return False
    way = 1 if whole.regressed else -1
    names = ["microseconds", "busy_microseconds", "peak_bytes"]
    for name in names if whole.steps[0].microseconds else ["launches", "bytes"]:
        was, now, tried = (getattr(x, name) or 0 for x in (*whole.steps, part.steps[1]))
        if way * (now - was) > NOISE * was and (tried - was) / (now - was) < _MOST_OF_IT:
            return False
    return True


def _rules(found: Diff) -> set[str]:
    changes = (x for entry in found.changes for x in (entry, *entry.effects))
    return {x.rule for x in changes if x.verdict == "regression"} - {"", SETBACK}


def _can_be_set(setting: Setting, side: int) -> bool:
    """Whether that side can be given the other one's value."""
    value = setting.before if side == AFTER else setting.after
    if setting.kind == OPTION:
        return not value.startswith("<")
    return setting.kind == FIX or value == OFF


def _overrides(
    settings: Sequence[Setting], chosen: Sequence[Setting], side: int, plans: Sequence[Plan]
) -> dict[str, Any]:
    """The overrides for `side` under which only `chosen` have the second side's values."""
    values = {x: x.after if x in chosen else x.before for x in settings}
    other = [x for x in settings if (x in chosen) == (side == BEFORE)]
    overrides: dict[str, Any] = {
        FORCED_OPTIONS: {x.name: ast.literal_eval(values[x]) for x in other if x.kind == OPTION},
        SKIPPED_PASSES: [x.name for x in other if x.kind == PASS],
    }
    if fixes := [x for x in settings if x.kind == FIX]:
        old, new = (x.fixes for x in filter(None, map(settings_of, plans)))
        overrides[FIXES] = [x for x in old if x in new] + [x.name for x in fixes if values[x] == ON]
    return overrides
