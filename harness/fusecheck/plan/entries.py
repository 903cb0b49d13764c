"""The entries of a report: the changes that have one cause, told as one and ranked by cost."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from .change import HOST, OVERLAP, SETBACK, VERDICTS, Cause, Change
from .launch import SYNCS, Launch
from .weighing import Scales, Shift

_STRUCTURE = "the graphs themselves"


def add_waiting(changes: Sequence[Change], shift: Shift) -> None:
    """Share the change in the GPU's waiting time among the changes that could have caused it."""
    for kind, time in ((OVERLAP, shift.exposed), (HOST, shift.idle)):
        suspects = [x for x in changes if x.delays == kind and _direction(x) * time >= 0]
        foremost = max((x.precedence for x in suspects), default=0)
        suspects = [x for x in suspects if x.precedence == foremost]
        for change in suspects:
            change.waiting = time * change.times / sum(x.times for x in suspects)


def _direction(change: Change) -> int:
    syncs = [sum(SYNCS in x.traits for x in side) for side in (change.before, change.after)]
    return change.leaning or syncs[1] - syncs[0]


def entries_of(
    changes: Sequence[Change], scales: Scales, shift: Shift | None, is_faster: bool
) -> list[Change]:
    """Merge the weighed changes of one set of ranks into one entry for each cause."""
    groups = _by_cause(changes)
    for group in groups if is_faster else ():
        _excuse_splits(group, scales)
    entries = [_merged(group, scales) for group in groups]
    # If launches moved between graphs that run unequally often, only the step's total is right.
    if shift and not any(x.rule == "recompile" and not x.reshapes_graphs for x in changes):
        for entry in (x for x in entries if x.reshapes_graphs):
            entry.cost = shift.busy - sum(x.cost for x in entries if x is not entry)
            entry.is_priced = True
    return entries


def ranked(entries: Sequence[Change]) -> list[Change]:
    """Sort the worst first. A mere consequence, such as a higher peak, follows its cause."""

    def key(entry: Change) -> tuple[int, bool, bool, float]:
        time = entry.cost + entry.waiting
        size = {"regression": time, "improvement": -time}.get(entry.verdict, abs(time))
        return VERDICTS.index(entry.verdict), entry.rule != "fit", entry.rule == "peak", -size

    return sorted(entries, key=key)


def _by_cause(changes: Sequence[Change]) -> list[list[Change]]:
    """Changes belong together if they share an edit, a launch or a topic, even through others."""
    is_recut = any(x.reshapes_graphs and x.moves_launches for x in changes)
    leaders: dict[Hashable, Hashable] = {}

    def leader(token: Hashable) -> Hashable:
        while (above := leaders.setdefault(token, token)) != token:
            leaders[token], token = leaders[above], above
        return token

    for change in changes:
        for token in _tokens(change, is_recut):
            leaders[leader(token)] = leader(id(change))
    groups: dict[Hashable, list[Change]] = {}
    for change in changes:
        groups.setdefault(leader(id(change)), []).append(change)
    return list(groups.values())


def _tokens(change: Change, is_recut: bool) -> Iterator[Hashable]:
    is_edited = any(map(_is_edit, change.causes))
    yield from map(id, (*change.before, *change.after))
    yield from (x.edit for x in change.causes if x.edit)
    if change.reshapes_graphs or (is_recut and (change.before or change.after) and not is_edited):
        yield _STRUCTURE
    elif change.topic and not is_edited:
        yield change.topic


def _excuse_splits(changes: list[Change], scales: Scales) -> None:
    """Excuse the splits of an edit that is clearly a gain, such as the kernels for fp8 scales."""
    splits = [x for x in changes if x.rule == "split" and any(map(_is_edit, x.causes))]
    if splits and scales.of_launches(*_all_launches(changes))[0] == -1:
        for change in splits:
            change.verdict, change.rule = "neutral", ""


def _is_edit(cause: Cause) -> bool:
    return bool(cause.edit) and not cause.is_weak


def _all_launches(changes: list[Change]) -> tuple[list[Launch], list[Launch]]:
    return _each_once([x.before for x in changes]), _each_once([x.after for x in changes])


def _merged(changes: list[Change], scales: Scales) -> Change:
    if len(changes) == 1:
        return replace(changes[0], causes=_distinct(changes[0].causes))
    lead, *others = sorted(changes, key=_how_telling, reverse=True)
    worst = min(lead, *others, key=lambda x: VERDICTS.index(x.verdict))
    before, after = _all_launches(changes)
    sign, cost = scales.of_launches(before, after)
    effects: dict[str, Change] = {}
    told: set[int] = set()
    for change in (lead, *others):
        own = set(map(id, (*change.before, *change.after)))
        if own and own <= told:  # The time of its launches has been given already.
            change = replace(change, cost=0)
        told |= own
        first = effects.get(change.summary)
        effects[change.summary] = _with_more(first, change) if first else change
    # Once the graphs are cut in other places, changes in their launches are no evidence.
    evidence = [x for x in (lead, *others) if x.is_explained or not lead.moves_launches]
    roots = [x for x in (lead, *others) if x.reshapes_graphs]
    causes = [
        x for change in (roots if lead.moves_launches else (lead, *others)) for x in change.causes
    ]
    return replace(
        effects.pop(lead.summary),
        verdict=worst.verdict,
        rule=worst.rule,
        before=before,
        after=after,
        cost=cost,
        waiting=sum(x.waiting for x in changes),
        is_priced=any(x.is_priced for x in changes) and sign is not None,
        causes=_distinct(causes),
        details=_joined([x.details for x in evidence]),
        effects=list(effects.values()),
    )


def _how_telling(change: Change) -> tuple[object, ...]:
    has_rule = change.rule not in ("", SETBACK)
    time = round(abs(change.cost + change.waiting), 1)
    severity = -VERDICTS.index(change.verdict)
    is_regrouping = [x.ops for x in change.before] != [x.ops for x in change.after]
    return change.precedence, severity, has_rule, time, is_regrouping or change.leaning > 0


def _with_more(first: Change, more: Change) -> Change:
    cost, waiting = first.cost + more.cost, first.waiting + more.waiting
    return replace(first, times=first.times + more.times, cost=cost, waiting=waiting)


def _distinct(causes: list[Cause]) -> list[Cause]:
    """Keep each edit once, and a bare place only if no other cause names a place."""
    found: dict[Hashable, Cause] = {}
    for cause in sorted(causes, key=lambda x: x.is_weak):
        found.setdefault(cause.edit or cause.text or cause, cause)
    explained = {x.sources for x in found.values() if x.text and not x.is_weak}
    told = [x for x in found.values() if x.text and not (x.is_weak and x.sources in explained)]
    return told + [x for x in found.values() if not x.text] * (not any(x.sources for x in told))


def _joined(details: list[list[str]]) -> list[str]:
    """Join the details, dropping repeated lines. An indented line belongs to the one above it."""
    lines: list[str] = []
    said: set[str] = set()
    for own in details:
        is_new = True
        for line in own:
            is_new = is_new if line[:1] == " " else line.removeprefix("+ ") not in said
            lines += [line] * is_new
        said.update(line.removeprefix("+ ") for line in own)
    return lines


def _each_once(sides: list[list[Launch]]) -> list[Launch]:
    """The union of `sides`, with each launch as often as the side that has it most often."""
    times, launches = Counter[int](), {id(x): x for side in sides for x in side}
    for side in sides:
        for number, own in Counter(map(id, side)).items():
            times[number] = max(times[number], own)
    return [launches[number] for number in times.elements()]
