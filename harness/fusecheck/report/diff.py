"""Two Plans side by side, as `fusecheck diff` prints them."""

from dataclasses import dataclass

from ..common.text import megabytes
from ..plan import Plan
from ..plan.changes import Change, are_counted, changes_between, comparable_totals
from .phrases import title


@dataclass
class Diff:
    before: Plan
    after: Plan
    changes: list[Change]

    @property
    def regressed(self) -> bool:
        return any(change.verdict == "regression" for change in self.changes)

    def totals(self) -> str:
        ranks = self.before.ranks[0], self.after.ranks[0]
        old, new = comparable_totals(*ranks)
        repeats = are_counted(*ranks) and any(g.calls != 1 for r in ranks for g in r.graphs)
        moved = f"moving {megabytes(old.bytes)} -> {megabytes(new.bytes)}"
        verdict = "a regression" if self.regressed else "no regression"
        return f"{old.kernels} -> {new.kernels} kernels{' a step' * repeats}, {moved}: {verdict}"

    def heading(self, change: Change) -> str:
        return change.heading

    def __str__(self) -> str:
        lines = [f"before: {title(self.before)}", f"after:  {title(self.after)}", ""]
        for change in self.changes:
            lines += [self.heading(change), *(f"  {detail}" for detail in change.details)]
        lines += [] if self.changes else ["no change"]
        notes = (
            note for plan in (self.before, self.after) if plan.is_imported for note in plan.notes
        )
        return "\n".join([*lines, "", self.totals(), *dict.fromkeys(notes)])


def diff(before: Plan, after: Plan) -> Diff:
    exact = before.is_imported == after.is_imported
    return Diff(before, after, changes_between(before.ranks, after.ranks, exact))
