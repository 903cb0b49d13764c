"""Two Plans side by side, as `fusecheck diff` prints them."""

from dataclasses import dataclass, field

from ..common.errors import FusecheckError
from ..common.text import duration, megabytes
from ..plan import Plan, RankPlan
from ..plan.change import Change
from ..plan.changes import are_counted, comparable_totals
from ..plan.details import WHOLE_STEP, lacking
from ..plan.outline import format_for
from ..plan.plan import EXCERPT
from ..plan.verdict import SIZES_ALONE, judge
from .phrases import misfits, title
from .profiles import Comparison, beside_plan, beside_profile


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

    @property
    def regressed(self) -> bool:
        return any(change.verdict == "regression" for change in self.changes)

    def totals(self) -> str:
        verdict = "a regression" if self.regressed else "no regression"
        if self.profile:
            return "inconclusive" if self.profile.doubts and not self.regressed else verdict
        ranks = self.before.ranks[0], self.after.ranks[0]
        old, new = comparable_totals(*ranks)
        repeats = are_counted(*ranks) and any(g.calls != 1 for r in ranks for g in r.graphs)
        moved = f"moving {megabytes(old.bytes)} -> {megabytes(new.bytes)}"
        peaks = [x for x in (self.before.step.peak_bytes, self.after.step.peak_bytes) if x]
        moved += f", peak {' -> '.join(map(megabytes, peaks))}" * (len(peaks) == 2)
        return f"{old.kernels} -> {new.kernels} kernels{' a step' * repeats}, {moved}: {verdict}"

    @property
    def time(self) -> str | None:
        was, now = self.before.step, self.after.step
        if self.before.is_profiled != self.after.is_profiled:
            return None
        if not (was.microseconds and now.microseconds and was.busy_microseconds):
            return None
        step = _from_to(was.microseconds, now.microseconds)
        busy = _from_to(was.busy_microseconds, now.busy_microseconds or 0)
        how = "measured" if self.after.is_profiled else "estimated"
        return f"the step takes {step}, and its launches {busy} ({how})"

    def heading(self, change: Change) -> str:
        return change.heading

    def __str__(self) -> str:
        lines = [f"before: {title(self.before)}", f"after:  {title(self.after)}", ""]
        lines[:0] = misfits(self.after)
        for change in self.changes:
            lines += [self.heading(change), *(f"  {detail}" for detail in change.details)]
        lines += [] if self.changes or self.profile else ["no change"]
        plans = self.before, self.after
        notes = (note for x in plans if x.is_imported or x.is_profiled for note in x.notes)
        older = (
            f"a plan is of an older format: capturing it again would add {added}"
            for plan in plans
            if not plan.is_imported and (added := lacking(format_for(plan.ranks[0]), WHOLE_STEP))
        )
        lines += [""] * bool(lines[-1])
        lines += [*self.remarks, *filter(None, [self.time]), self.totals()]
        return "\n".join([*lines, *dict.fromkeys([*notes, *older])])


def _from_to(was: float, now: float) -> str:
    return f"{duration(was)} -> {duration(now)} ({now / was - 1:+.1%})"


def diff(before: Plan, after: Plan) -> Diff:
    """Raises FusecheckError if it finds no regression, but could not have seen every one."""
    if before.is_profiled or after.is_profiled:
        return _with_profile(before, after)
    exact = before.is_imported == after.is_imported
    pricers = before.pricer, after.pricer
    judged = judge(before.ranks, after.ranks, pricers, after.world_size, exact)
    found = Diff(before, after, judged.changes)
    if judged.sizes == SIZES_ALONE:
        found.remarks.append(f"{judged.sizes}, so the step's time is not judged")
    elif judged.sign is None and judged.changes:
        why = judged.sizes or "one of the plans tells too little to be priced"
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
    return found


def _with_profile(before: Plan, after: Plan) -> Diff:
    """A Plan is the baseline of a profile, on whichever side it is given."""
    before, after = sorted((before, after), key=lambda plan: plan.is_profiled)
    compared = (beside_profile if before.is_profiled else beside_plan)(before, after)
    found = Diff(before, after, compared.changes, compared.lines, compared)
    if compared.doubts and not found.regressed:
        error = Inconclusive(f"cannot rule out a regression: {compared.doubts[0]}")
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
