"""Two Plans side by side, as `fusecheck diff` prints them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..common.errors import FusecheckError
from ..common.text import count, duration, megabytes
from ..plan import Plan, RankPlan, Totals
from ..plan.change import VERDICTS, Change
from ..plan.changes import are_counted, comparable_totals
from ..plan.details import WHOLE_STEP, lacking
from ..plan.outline import format_for
from ..plan.plan import EXCERPT
from ..plan.settings import differing_settings
from ..plan.verdict import SIZES_ALONE, judge
from .phrases import misfits, title
from .profiles import Comparison, beside_plan, beside_profile
from .settings import Narrowed
from .step import is_paced_by_host

_CHANGES_SHOWN, _KERNELS = 10, "Generated kernels"


class Figure(NamedTuple):
    name: str
    before: str
    after: str
    change: str


class Inconclusive(FusecheckError):
    """No regression was found, but one may have gone unseen. `diff` has what was found."""

    diff: "Diff"


@dataclass
class Diff:
    before: Plan
    after: Plan
    changes: list[Change]
    remarks: list[str] = field(default_factory=list)
    profile: Comparison | None = None
    """Set if a side is a profiler's trace."""
    narrowed: Narrowed = field(default_factory=lambda: Narrowed([]))
    origins: tuple[str, str] = "", ""
    """Where each side's code comes from, if that is what tells them apart."""
    doubts: list[str] = field(default_factory=list)
    """Why a regression may have gone unseen."""

    @property
    def regressed(self) -> bool:
        return self.verdict == "regression"

    @property
    def verdict(self) -> str:
        return min((x.verdict for x in self.changes), key=VERDICTS.index, default="neutral")

    @property
    def outcome(self) -> str:
        if self.doubts and not self.regressed:
            return "inconclusive"
        return "a regression" if self.regressed else "no regression"

    @functools.cached_property
    def steps(self) -> tuple[Totals, Totals]:
        return self.before.step, self.after.step

    @property
    def titles(self) -> list[str]:
        sides = zip(self.origins, (self.before, self.after), strict=True)
        return [f"{origin}, " * bool(origin) + title(plan) for origin, plan in sides]

    def totals(self) -> str:
        if self.profile:
            return self.outcome
        ranks = self.before.ranks[0], self.after.ranks[0]
        old, new = comparable_totals(*ranks)
        repeats = are_counted(*ranks) and any(g.calls != 1 for r in ranks for g in r.graphs)
        moved = f"moving {megabytes(old.bytes)} -> {megabytes(new.bytes)}"
        return (
            f"{old.kernels} -> {new.kernels} kernels{' a step' * repeats}, {moved}: {self.outcome}"
        )

    def figures(self) -> list[Figure]:
        """What both sides tell of their step."""
        how = "measured" if self.after.is_profiled else "estimated"
        rows: list[tuple[str, Sequence[Any], Callable[[Any], str]]] = []
        if self.before.is_profiled == self.after.is_profiled:
            rows += [
                (f"The step's time ({how})", [x.microseconds for x in self.steps], duration),
                ("The sum of its launches", [x.busy_microseconds for x in self.steps], duration),
            ]
        if all(peaks := [x.peak_bytes for x in self.steps]):
            rows.append(("Peak memory", peaks, megabytes))
        elif not (self.before.is_imported or self.after.is_imported):
            sides = self.before, self.after
            peaks = [max((x.peak_bytes for x in plan.graphs), default=0) for plan in sides]
            rows.append(("The largest peak of a graph", peaks, megabytes))
        found = [
            Figure(name, as_text(was), as_text(now), f"{now / was - 1:+.1%}")
            for name, (was, now), as_text in rows
            if was and now
        ]
        if not self.profile:
            old, new = (
                x.kernels for x in comparable_totals(self.before.ranks[0], self.after.ranks[0])
            )
            found.append(Figure(_KERNELS, str(old), str(new), f"{new - old:+}"))
        return found

    @property
    def notes(self) -> list[str]:
        plans = self.before, self.after
        notes = (note for x in plans if x.is_imported or x.is_profiled for note in x.notes)
        older = (
            f"a plan is of an older format: capturing it again would add {added}"
            for plan in plans
            if not plan.is_imported and (added := lacking(format_for(plan.ranks[0]), WHOLE_STEP))
        )
        failures = (f"{x.workload}: {x.failure}" for x in plans if x.failure)
        return list(dict.fromkeys([*notes, *older, *failures]))

    def text(self, everything: bool = False) -> str:
        """With `everything`, no change is cut short or left out."""
        figures = (x for x in self.figures() if x.name != _KERNELS)
        opening = [f"{x.name.lower()}: {x.before} -> {x.after} ({x.change})" for x in figures]
        opening += [f"before: {self.titles[0]}", f"after:  {self.titles[1]}"]
        changes = []
        for change in (shown := self.changes[: None if everything else _CHANGES_SHOWN]):
            changes += [change.heading, *(f"  {line}" for line in change.explanation(everything))]
        if rest := self.changes[len(shown) :]:
            worse = sum(x.verdict == "regression" for x in rest)
            among = f", with {count(worse, 'regression')} among them" * bool(worse)
            changes.append(f"and {count(len(rest), 'more change')}{among} (--all shows them)")
        parts = [
            [*misfits(self.after), *opening],
            [*self.narrowed.lines()],
            changes or ["no change"] * (not self.profile),
            [*self.remarks, self.totals(), *self.notes],
        ]
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def __str__(self) -> str:
        return self.text()


def diff(before: Plan, after: Plan) -> Diff:
    """Raises FusecheckError if it finds no regression, but could not have seen every one."""
    if before.is_profiled or after.is_profiled:
        return _with_profile(before, after)
    exact = before.is_imported == after.is_imported
    pricers = before.pricer, after.pricer
    judged = judge(before.ranks, after.ranks, pricers, after.world_size, exact)
    found = Diff(before, after, judged.changes)
    if judged.changes:
        found.narrowed = Narrowed(differing_settings(before, after))
    if judged.changes and any(x and is_paced_by_host(x) for x in (before.timeline, after.timeline)):
        found.remarks.append("the host sets the pace, so it may hide some of the launches' time")
    if judged.sizes == SIZES_ALONE:
        found.remarks.append(f"{judged.sizes}, so the step's time is not judged")
    elif judged.sign is None and judged.changes:
        why = judged.doubt or "one of the plans tells too little to be priced"
        found.remarks.append(f"cannot tell whether the step is slower: {why}")
    if not found.regressed:
        for plan in (before, after):
            if EXCERPT in plan.notes:
                raise FusecheckError(f"cannot rule out a regression: in {plan.workload}, {EXCERPT}")
        if before.ranks[0].step and after.ranks[0].step:
            _check_that_steps_were_seen(before, after)
        if after.ranks[0].eager is None and (
            after.is_imported or before.ranks[0].eager is not None
        ):
            _check_that_no_work_is_missing(before, after)
    if judged.may_be_slower and judged.changes:
        found.doubts.append("the step may be slower, but a plan tells too little: capture it again")
    return _unless_doubtful(found)


def _with_profile(before: Plan, after: Plan) -> Diff:
    """A Plan is the baseline of a profile, on whichever side it is given."""
    before, after = sorted((before, after), key=lambda plan: plan.is_profiled)
    compared = (beside_profile if before.is_profiled else beside_plan)(before, after)
    found = Diff(before, after, compared.changes, compared.lines, compared, doubts=compared.doubts)
    return _unless_doubtful(found)


def _unless_doubtful(found: Diff) -> Diff:
    if found.doubts and not found.regressed:
        error = Inconclusive(f"cannot rule out a regression: {found.doubts[0]}")
        error.diff = found
        raise error
    return found


def _check_that_steps_were_seen(before: Plan, after: Plan) -> None:
    was, now = (
        [x.step for x in plan.ranks if x.step and x.step.is_partial] for plan in (before, after)
    )
    if now and not was:
        unseen = "".join(now[0].unseen[:1])
        raise FusecheckError(f"cannot rule out a regression: {after.workload} lacks {unseen}")


def _check_that_no_work_is_missing(before: Plan, after: Plan) -> None:
    """A log shows neither where it was cut off between two graphs, nor what ran in eager."""
    ranks = {rank.rank: rank for rank in before.ranks}
    for new in after.ranks:
        old = ranks.get(new.rank, before.ranks[0])
        matmuls = [sum(x.is_matmul for x in rank.launches()) for rank in (old, new)]
        lacks = [f"{matmuls[0] - matmuls[1]} of {matmuls[0]} matmuls"] * (matmuls[1] < matmuls[0])
        lost = set() if before.is_imported != after.is_imported else _ops(old) - _ops(new)
        if len(new.graphs) < len(old.graphs) and (lost or _is_part_of(new, old)):
            lacks.append(f"{len(old.graphs) - len(new.graphs)} of {len(old.graphs)} graphs")
        if lacks:
            raise FusecheckError(
                f"cannot rule out a regression: rank {new.rank} of {after.workload} lacks "
                f"{' and '.join(lacks)}. Either it is cut short, or that work ran in eager, "
                "which `fusecheck run` would record"
            )


def _ops(rank: RankPlan) -> set[str]:
    return {op for launch in rank.launches() for op in launch.ops} - {"copy", "clone"}


def _is_part_of(new: RankPlan, old: RankPlan) -> bool:
    """Whether each of its graphs is one of `old`, as opposed to several that were joined."""
    shapes = (
        iter(
            [(g.phase, [(x.kind, x.is_kernel and x.name) for x in g.launches]) for g in rank.graphs]
        )
        for rank in (new, old)
    )
    ours, theirs = shapes
    return all(shape in theirs for shape in ours)
