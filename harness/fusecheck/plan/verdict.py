"""One verdict on two plans, for golden checks, `diff` and `review`.

The step's price judges time, and the peak judges memory. `change.RULES` has the rest.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from .change import SETBACK, Change, by_rule, verdict_of
from .changes import are_counted, changes_between, comparable
from .details import switches_of
from .entries import add_waiting, entries_of, ranked
from .launch import UNALIGNED, Launch
from .model import RankPlan
from .outline import rank_groups, rank_outline
from .price.launches import Pricer
from .weighing import Pair, Scales, agreed

SIZES_ALONE, OTHER_SIZES = "only the sizes of the inputs changed", "the inputs have other sizes"
PARTLY_UNSEEN = "the step is partly unseen"


@dataclass
class Judgement:
    changes: list[Change]
    """The changes, the worst first. Those with one cause are merged into one and its effects."""
    sign: int | None
    """The sign of the change in the step's time, or None if the plans cannot tell it."""
    sizes: str = ""
    """`SIZES_ALONE` or `OTHER_SIZES`, if the inputs differ."""
    is_exact: bool = True
    """Whether both sides have all that a price needs."""
    ratios: Sequence[float] = ()
    """The new step's time over the old one's, by each way of pricing them."""
    doubt: str = ""
    """Why there is no sign, if there is a reason other than what the plans lack."""
    may_be_slower: bool = False
    """True if there is no sign although one way of pricing finds the step slower."""


def judge(
    before: Sequence[RankPlan],
    after: Sequence[RankPlan],
    pricers: tuple[Pricer, Pricer],
    world_size: int = 0,
    exact: bool = True,
) -> Judgement:
    """Compare two plans' ranks. Unless `exact`, launches are told apart by their kinds alone."""
    pairs = [_comparable(*pair) for pair in _paired_ranks(before, after)]
    scales = Scales(pairs, pricers, world_size, exact)
    sizes = _sizes(pairs)
    by_rank = _folded(pairs, exact)
    changes = [change for own in by_rank.values() for change in own]
    is_same = not changes and all(rank_outline(old) == rank_outline(new) for old, new in pairs)
    is_level = sizes == SIZES_ALONE or (is_same and not scales.is_full)
    signs = {0} if is_level else scales.of_step()
    sign = agreed(signs)
    if sign is not None and ((sizes == OTHER_SIZES and sign < 1) or not (sign or scales.is_full)):
        sign = 0 if is_same or sizes == SIZES_ALONE else None
    is_partial = any(new.step and new.step.is_partial for _, new in pairs)
    # Fewer launches prove no gain if some were not seen, or if all are priced alike.
    if (is_partial and sign != 1 and not is_same) or (sign == -1 and not exact):
        sign = None
    has_times = exact and all(rank.step and rank.step.memory for pair in pairs for rank in pair)
    shifts = scales.shifts if has_times else {}
    for rank in shifts.keys() & by_rank:
        add_waiting(by_rank[rank], shifts[rank])
    for change in changes:
        _weigh(change, scales, sign, sizes, has_times)
    if sizes != SIZES_ALONE and -1 not in signs:
        for change in (x for x in changes if x.leaning > 0 and x.verdict == "neutral"):
            change.verdict, change.rule = "regression", SETBACK
    is_told = any(x.verdict == verdict_of(sign or 0) and x.rule != "peak" for x in changes)
    changes = [
        x
        for at, own in by_rank.items()
        for x in entries_of(own, scales, shifts.get(at), sign == -1)
    ]
    if sign and not is_told:
        changes.append(
            Change(verdict_of(sign), f"the step is {'slower' if sign > 0 else 'faster'}")
        )
    have_parted = exact and len(rank_groups(before)) == 1 < len(rank_groups(after))
    if have_parted and not any(x.verdict == "regression" for x in changes):
        changes.append(by_rule("ranks", "the ranks no longer agree"))
    # A step that cannot run has gained nothing, and neither may one whose time is not known.
    if sign is None or any(x.rule == "fit" and x.verdict == "regression" for x in changes):
        for change in (x for x in changes if x.verdict == "improvement"):
            change.verdict = "neutral"
    doubt, may_be_slower = PARTLY_UNSEEN if is_partial else sizes, sign is None and 1 in signs
    return Judgement(
        ranked(changes), sign, sizes, scales.is_full, scales.ratios, doubt, may_be_slower
    )


def _weigh(change: Change, scales: Scales, step: int | None, sizes: str, has_times: bool) -> None:
    """Set the cost and the verdict of a change."""
    own, cost = scales.of_launches(change.before, change.after)
    change.cost, change.is_rough = cost, not scales.is_full
    change.is_priced = bool(change.before or change.after or change.waiting) and (
        scales.is_full or (has_times and own is not None)
    )
    if change.rule == "peak" and (
        sizes == SIZES_ALONE or (sizes and change.verdict != "regression")
    ):
        change.verdict = "neutral"
    # Inductor splits a long reduction into stages to make it faster, at some sizes.
    is_staged = sizes == SIZES_ALONE and sum(x.kind == "reduction" for x in change.after) > 1
    if change.rule == "split" and (
        own == -1 or is_staged or (own is None and step != 1 and cost < 0)
    ):
        change.verdict, change.rule = "neutral", ""
    if sizes == SIZES_ALONE and _is_unaligned_by_its_size(change):
        change.verdict, change.rule = "neutral", ""
    if not change.rule and step and (change.leaning or cost + change.waiting) * step > 0:
        change.verdict = verdict_of(step)


def _is_unaligned_by_its_size(change: Change) -> bool:
    is_resized = [x.size for x in change.before] != [x.size for x in change.after]
    return change.rule == "unpriced setting" and UNALIGNED in change.topic and is_resized


def _paired_ranks(before: Sequence[RankPlan], after: Sequence[RankPlan]) -> Iterator[Pair]:
    old = {rank.rank: rank for rank in before}
    for rank in after:
        stand_in = before[-1] if rank is after[-1] and rank.rank else before[0]
        yield old.get(rank.rank, stand_in), rank


def _comparable(old: RankPlan, new: RankPlan) -> Pair:
    """Reduce two ranks to what both tell. Without a step, that limits eager work and calls."""
    old, new = comparable(old, new)
    if old.step and new.step:
        return old, new
    # Work may have moved beyond the first or last graph. A golden file lacks what ran there.
    has_outside = old.totals().launches > new.totals().launches and any(x.code for x in old.graphs)
    is_seen, has_counts = None not in (old.eager, new.eager), are_counted(old, new)
    whole_run = old.counts_whole_run or new.counts_whole_run

    def told(rank: RankPlan) -> RankPlan:
        works = rank.eager if has_outside or not is_seen else rank.eager_between_graphs
        if is_seen and whole_run:  # The counts follow the length of the run.
            works = [replace(x, times=0, bytes=0) for x in {x.op: x for x in works or ()}.values()]
        graphs = rank.graphs if has_counts else [replace(x, calls=None) for x in rank.graphs]
        return replace(rank, graphs=graphs, eager=works if is_seen else works and [])

    return told(old), told(new)


def _folded(pairs: Sequence[Pair], exact: bool) -> dict[int, list[Change]]:
    """The changes of each group of ranks that changed alike, under the group's first rank.

    Equal changes within a rank, as in every layer, are folded into one.
    """
    groups: dict[tuple[str, str], tuple[Pair, list[int]]] = {}
    for pair in pairs:
        groups.setdefault((rank_outline(pair[0]), rank_outline(pair[1])), (pair, []))[1].append(
            pair[1].rank
        )
    changes: dict[int, list[Change]] = {}
    for pair, ranks in groups.values():
        folded: dict[tuple[object, ...], Change] = {}
        for change in changes_between(*pair, exact):
            change.ranks = ranks if len(groups) > 1 else []
            change.before, change.after = change.before * change.times, change.after * change.times
            first = folded.setdefault((change.summary, *change.details, *change.causes), change)
            if first is not change:
                first.times += change.times
                first.before += change.before
                first.after += change.after
        changes[ranks[0]] = list(folded.values())
    return changes


def _sizes(pairs: Sequence[Pair]) -> str:
    """`OTHER_SIZES` if the inputs' sizes differ, `SIZES_ALONE` if nothing else does, or empty."""
    if not any(_is_resized(*pair) for pair in pairs):
        return ""
    # Unless both sides have a step, they may tell their launches in different ways.
    is_all = all(
        _work(old) == _work(new) if old.step and new.step else _outlined(old) == _outlined(new)
        for old, new in pairs
    )
    return SIZES_ALONE if is_all else OTHER_SIZES


def _outlined(rank: RankPlan) -> list[tuple[str, list[str]]]:
    return [(x.kind, x.ops) for x in _launches(rank)]


def _launches(rank: RankPlan) -> list[Launch]:
    return [*rank.launched()] if rank.step else [*rank.launches()]


def _is_resized(old: RankPlan, new: RankPlan) -> bool:
    was, now = (rank.step and rank.step.inputs for rank in (old, new))
    launches = [*map(_launches, (old, new))]
    batches = {x.step.serving.batch for x in (old, new) if x.step and x.step.serving}
    if len(batches) > 1:
        return True
    if not (was and now):
        # An older plan tells only that the same launches have other sizes.
        ops, sizes = (
            [[(x.kind, x.ops, with_size and x.size) for x in side] for side in launches]
            for with_size in (False, True)
        )
        return ops[0] == ops[1] and sizes[0] != sizes[1]
    shapes = [[(x.size, *(y.size for y in x.operands)) for x in side] for side in launches]
    return was.elements != now.elements and was.tensors == now.tensors and shapes[0] != shapes[1]


def _work(rank: RankPlan) -> tuple[object, ...]:
    """What stays the same when only sizes change. Sizes may regroup the kernels' ops."""
    launches = _launches(rank)
    calls = Counter(
        (*x.ops, *(x.dtypes or ()), *switches_of(x))
        for x in launches
        if not x.is_kernel and x.ops != ["sum"]
    )
    fused = {name for x in launches if x.is_kernel for name in (*x.ops, *(x.dtypes or ()))}
    return calls, fused, len(rank.graph_breaks)
