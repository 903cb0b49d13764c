"""How much longer one plan's kernels take than another's, by the cost model's estimates."""

from collections import Counter
from collections.abc import Iterator

from ..common.text import count
from .details import differences
from .launch import Launch
from .model import RankPlan
from .outline import launch_line

_LAUNCH_MICROSECONDS = 2.0


def time_change(old: RankPlan, new: RankPlan, per_step: bool) -> str | None:
    """None unless `new` has estimates. If `old` has none, as from a golden file, it borrows."""
    if not (old.step and new.step):
        old, new = old.without_step(), new.without_step()
    after = new.microseconds(per_step)
    if not after or not (rate := max(graph.copy_rate or 0 for graph in new.graphs)):
        return None
    before = old.microseconds(per_step) or _borrowed(old, new, per_step, rate)
    if not before or abs(after - before) < 0.5:
        return None
    amount = count(max(1, round(abs(after - before))), "microsecond")
    share = f"{abs(after - before) / before:.0%}"
    way = "more" if after > before else "less"
    return f"about {amount} {way} a step, {share} of the time in generated kernels (estimated)"


def _borrowed(old: RankPlan, new: RankPlan, per_step: bool, rate: float) -> float:
    """A kernel that both have takes what it does in `new`. The others go by their bytes."""
    alike = new if old.has_details else new.without_details()
    known = {launch_line(x): x.microseconds for x in alike.launches() if x.microseconds}
    gone = [(x, times) for x, times in _kernels(old, per_step) if launch_line(x) not in known]
    recorded = {launch_line(x) for x in old.launches()}
    come = [x for x, _ in _kernels(alike, per_step) if launch_line(x) not in recorded]
    total = sum(known.get(launch_line(x), 0) * times for x, times in _kernels(old, per_step))
    paces: dict[str, float] = {}
    for launch, times in gone:
        # A successor that does the same work in the same way shows how far from a copy it is.
        if (line := launch_line(launch)) not in paces:
            heirs = [x for x in come if _is_like(launch, x)]
            busy = sum(max(0, (x.microseconds or 0) - _LAUNCH_MICROSECONDS) for x in heirs)
            paces[line] = max(1 / rate, busy / max(1, sum(x.bytes for x in heirs)))
        total += times * (_LAUNCH_MICROSECONDS + launch.bytes * paces[line])
    return total


def _is_like(old: Launch, new: Launch) -> bool:
    is_worse = any(worse > 0 for worse, _ in differences(old, new))
    return set(new.ops) - {"copy"} <= set(old.ops) and not is_worse


def _kernels(rank: RankPlan, per_step: bool) -> Iterator[tuple[Launch, int]]:
    for graph in rank.graphs:
        yield from (
            (x, graph.times if per_step else 1) for x in graph.kernels if x.kind != "template"
        )


def without_estimates(rank: RankPlan) -> Counter[str]:
    """The calls, templates and eager ops of a step, whose time the model does not know."""
    found: Counter[str] = Counter()
    for graph in rank.graphs:
        for launch in graph.launches:
            if launch.microseconds is None:
                found[f"{launch} in {' '.join(launch.dtypes or ())}"] += graph.times
    for work in rank.eager_between_graphs:
        found[f"{work.op} in eager"] += work.times
    return +found
