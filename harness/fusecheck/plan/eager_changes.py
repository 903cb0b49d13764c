"""What changed in the work that runs outside the graphs."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ..common.text import listed, megabytes
from . import eager
from .blame import Blame
from .change import HOST, Cause, Change, by_price
from .launch import OF_EAGER_CODE, ROUTINE_REASONS, SYNCS, Launch
from .lines import text_of
from .memory import NOISE
from .model import Eager, RankPlan
from .outline import beyond
from .pairing import Pairing, keys_of_equals, pair_up
from .regroupings import detail_changes

_LAUNCHES_LISTED, _OPS_NAMED = 4, 6


def eager_changes(old: RankPlan, new: RankPlan, blame: Blame) -> Iterator[Change]:
    if old.step and new.step:
        was, now = old.step.eager_and_further(), new.step.eager_and_further()
        left = pair_up(was, now, keys_of_equals(blame.old, blame.new))
        reasons = _new_reasons(old, new, left.come) | _new_reasons(new, old, left.gone)
        if any(_grown_and_shrunk(eager.works_of(was), eager.works_of(now))):
            totals = [Counter(x.ops[0] for x in side) for side in (was, now)]
            for gone, come in _by_line(left, reasons):
                change = _line_change(gone, come, reasons)
                change.details += _totals_of(come, totals[0], totals[1])
                yield change
        yield from _detail_changes(left)
    elif old.eager is not None and new.eager is None:
        yield by_price("eager work was not seen, so it is not compared")
    elif old.eager is not None and new.eager is not None:
        yield from _change_of_totals(old.eager, new.eager)


def _grown_and_shrunk(was: list[Eager], now: list[Eager]) -> tuple[list[Eager], list[Eager]]:
    counted = all(work.times for work in (*was, *now))
    return eager.grown(was, now, counted, NOISE), eager.grown(now, was, counted, NOISE)


def _new_reasons(one: RankPlan, other: RankPlan, launches: Sequence[Launch]) -> set[str]:
    """The reasons why Dynamo left these launches of `other` uncompiled, if `one` lacked them."""
    compiled = {text_of(op.source) for graph in one.graphs for op in graph.dataflow}
    known = {launch.reason for launch in one.launched()}
    if compiled and len(other.graph_breaks) <= len(one.graph_breaks):
        known.update(other.graph_breaks)
    found = {x.reason for x in launches if x.reason not in known or text_of(x.source) in compiled}
    return found - set(ROUTINE_REASONS)


def _by_line(left: Pairing, reasons: set[str]) -> list[tuple[list[Launch], list[Launch]]]:
    """Group the launches that went with those that came, by line, or else by op or place."""
    groups: dict[str, tuple[list[Launch], list[Launch]]] = {}
    homes: dict[str | int, str] = {}
    for launch in left.come:
        groups.setdefault(key := _origin(launch, reasons), ([], []))[1].append(launch)
        homes.setdefault(launch.ops[0], key)
        homes.setdefault(left.places[id(launch)], key)
    arrivals = set(groups)
    for launch in left.gone:
        if not (key := _origin(launch, reasons)) or key not in arrivals:
            key = homes.get(launch.ops[0], homes.get(left.places[id(launch)], key))
        groups.setdefault(key, ([], []))[0].append(launch)
    return list(groups.values())


def _origin(launch: Launch, reasons: set[str]) -> str:
    """The key that groups a launch: its line, or its reason if that is among `reasons`."""
    if launch.reason.startswith(OF_EAGER_CODE):
        return OF_EAGER_CODE
    return launch.reason if launch.reason in reasons else text_of(launch.source)


def _line_change(gone: list[Launch], come: list[Launch], reasons: set[str]) -> Change:
    was, now = (Counter(x.ops[0] for x in side) for side in (gone, come))
    syncs = [sum(SYNCS in x.traits for x in side) for side in (gone, come)]
    moved = [megabytes(sum(x.bytes for x in side)) for side in (gone, come)]
    more, less = _calls(now - was), _calls(was - now)
    if more and syncs[1] - syncs[0] >= (now - was).total():
        summary = f"the host now waits for the GPU in eager: {more}"
    elif more and not gone and all(x.is_copy for x in come):
        summary = f"a new copy in eager moves {moved[1]}: {more}"
    elif more and less:
        summary = f"other work runs in eager: {more}, in place of {less}"
    elif more or less:
        summary = f"{'more' if more else 'less'} work runs in eager: {more or less}"
    elif moved[0] != moved[1]:
        summary = f"in eager, {_calls(now)} now moves {moved[1]}, not {moved[0]}"
    else:
        summary = f"in eager, {_calls(now)} now runs with other dtypes or arguments"
    change = by_price(summary, [], gone, come)
    change.delays = HOST * (syncs[0] != syncs[1])
    first = max(come or gone, key=lambda x: x.bytes)
    if first.reason not in reasons or _calls(now) == _calls(was):
        for sign, side in (("-", gone), ("+", come)):
            change.details += [*dict.fromkeys(f"{sign} {x}" for x in side)][:_LAUNCHES_LISTED]
        return change
    lead = "because" if come else "it ran in eager because"
    change.causes = [Cause(f"{lead}: {first.reason}", (*filter(None, [first.source]),))]
    change.details, change.is_explained = [*eager.explained(eager.works_of(come or gone))], True
    return change


def _totals_of(come: list[Launch], was: Counter[str], now: Counter[str]) -> list[str]:
    """A line of totals for the ops that ran before too, or that do not fit in the summary."""
    ops = [op for op in dict.fromkeys(x.ops[0] for x in come) if now[op] > was[op]]
    told = [f"{now[x]}x {x} (before: {was[x]})" for x in ops if was[x] or len(ops) > _OPS_NAMED]
    return [f"in all, the step now has {listed(told, 4 * _OPS_NAMED)}"] * bool(told)


def _calls(ops: Counter[str]) -> str:
    return listed((f"{times}x {op}" for op, times in ops.most_common()), _OPS_NAMED)


def _detail_changes(left: Pairing) -> Iterator[Change]:
    """Compare each launch that went with a new one of the same op and size."""
    come: dict[tuple[str, ...], list[Launch]] = {}
    for launch in reversed(left.come):
        come.setdefault((launch.kind, launch.size, *launch.ops), []).append(launch)
    for launch in left.gone:
        if successors := come.get((launch.kind, launch.size, *launch.ops)):
            yield from detail_changes(launch, successors.pop())


def _change_of_totals(was: list[Eager], now: list[Eager]) -> Iterator[Change]:
    """The change in eager work for plans without a step, which hold only each op's totals."""
    more, less = _grown_and_shrunk(was, now)
    if not (more or less):
        return
    sides = [_as_launches(side) for side in (was, now)]
    calls = " -> ".join(str(sum(work.times for work in side)) for side in (was, now))
    moved = " -> ".join(megabytes(sum(work.bytes for work in side)) for side in (was, now))
    totals = f": {calls} calls, moving {moved}" * all(work.times for work in (*was, *now))
    amounts = [(len(side), sum(x.bytes for x in side)) for side in sides]
    way = "less" if not more else "more" if amounts[1][0] > amounts[0][0] or not less else "other"
    gone, come = beyond(sides[1], sides[:1]), beyond(sides[0], sides[1:])
    details = [*eager.explained(more or less)]
    change = by_price(f"{way} work runs in eager{totals}", details, gone, come)
    change.is_explained = True
    yield change


def _as_launches(works: Sequence[Eager]) -> list[Launch]:
    return [work.as_launch() for work in works for _ in range(work.times or 1)]
