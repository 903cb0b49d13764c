"""The cause of a change. Only what the two sides do not have in common can be one."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from ..common.text import listed
from .change import Cause, Change
from .copies import why_copied
from .launch import Launch
from .lines import Lines, Use, text_of, use_of
from .model import Graph, Incident, Missed, RankPlan

_LINES_NAMED = 3
_WHERE = re.compile(r", at .*:\d+$")


class Blame:
    """Finds the causes of changes. Unless `exact`, the two sides name their ops differently."""

    def __init__(self, old: RankPlan, new: RankPlan, exact: bool) -> None:
        self.old, self.new, self.exact = Lines(old), Lines(new), exact
        self._old_misses, self._new_misses = _Misses(old), _Misses(new)

    def add_lines(self, changes: Sequence[Change]) -> None:
        """Give each change of launches the edit that it comes from, or else its place."""
        changed = {id(x) for change in changes for x in change.after}
        neighbours = self._neighbours_of_edits(changed) if self.exact and self.old.texts else {}
        for change in (x for x in changes if (x.before or x.after) and not x.is_explained):
            if edits := self.edits(change.before, change.after):
                first = edits[: not edits[0].is_weak]
                change.causes = [*first, *change.causes, *edits[len(first) :]]
            else:
                near = [neighbours[id(x)] for x in change.after if id(x) in neighbours]
                change.causes += near[:1] or self._casts(change) or self._losses(change)
            if not change.source:
                line = self.new.main_line(change.after) or self.old.main_line(change.before)
                change.causes += [Cause("", (line,))] if line else []

    def edits(self, before: Sequence[Launch], after: Sequence[Launch]) -> list[Cause]:
        """The lines that have added ops to these launches, or have changed."""
        added = _edited_lines(self.old, self.new, before, after) if self.exact else {}
        causes, known = [], {op for launch in before for op in launch.ops}
        for line, ops in [*added.items()][:_LINES_NAMED]:
            if not (is_old := text_of(line) in self.old.texts):
                what = f"adds {listed(ops)}" if ops else "has changed"
            elif known.issuperset(ops):
                what = f"now runs {listed(ops)} more often"
            else:
                what = f"now also runs {listed(ops)}"
            if ops or not is_old:
                causes.append(Cause(f"because: this line {what}", (line,), text_of(line), is_old))
        return causes

    def _casts(self, change: Change) -> list[Cause]:
        """The first line that gives a dtype which these launches did not have."""
        if not change.before or not all(x.dtypes for x in change.before):
            return []
        known = {name for launch in change.before for name in launch.dtypes or ()}
        for launch in (x for x in change.after if id(x) in self.new.graphs):
            for op in map(self.new.graphs[id(launch)].dataflow.__getitem__, launch.computes):
                if op.source and "fp" in op.dtype and op.dtype in {*(launch.dtypes or ())} - known:
                    text = f"because: this line now gives {op.dtype}"
                    return [Cause(text, (op.source,), text_of(op.source), is_weak=True)]
        return []

    def _losses(self, change: Change) -> list[Cause]:
        lost = _edited_lines(self.new, self.old, change.after, change.before) if self.exact else {}
        return [
            Cause(f"because: this line no longer runs {listed(ops)}", (line,), text_of(line), True)
            for line, ops in lost.items()
            if ops
        ][:_LINES_NAMED]

    def copies(self, launches: Sequence[Launch]) -> list[Cause]:
        for launch in (x for x in launches if x.is_copy and id(x) in self.new.graphs):
            if reason := why_copied(self.new.graphs[id(launch)], launch):
                line = self.new.main_line([launch])
                return [Cause(f"because: {reason}", (line,) if line else ())]
        return []

    def _neighbours_of_edits(self, changed: set[int]) -> dict[int, Cause]:
        """For each changed launch, the edited line that feeds it or that it feeds."""
        found: dict[int, Cause] = {}
        for graph in self.new.rank.graphs:
            launches = [x for x in graph.launches if id(x) in changed]
            reached, fed = dict[int, str](), dict[int, str]()
            for at in sorted({at for x in launches for at in x.computes}):
                inputs = graph.dataflow[at].inputs
                if line := _new_line(self.old, self.new, use_of(graph, at)):
                    fed |= dict.fromkeys(inputs, line)
                if line := line or next((reached[x] for x in inputs if x in reached), None):
                    reached[at] = line
            for lines, how in ((fed, "its result goes to"), (reached, "its input comes from")):
                for launch in launches:
                    if line := next((lines[at] for at in launch.computes if at in lines), None):
                        text = f"because: {how} this line, which has changed"
                        found[id(launch)] = Cause(text, (line,), text_of(line), is_weak=True)
        return found

    def misses(
        self, before: Sequence[Launch], after: Sequence[Launch], is_split: bool = False
    ) -> list[Cause]:
        """The costliest fusion among `after` that is missed, and was not missed before."""
        old, new = self._old_misses, self._new_misses
        edited = {x.edit for x in self.edits(before, after)}

        def is_new(miss: Missed) -> bool:
            if miss.category in ("extern", "collective"):  # No fusion was lost there.
                return False
            if not self.old.texts:
                is_lost = miss.category == "async_tp" and not old.counts[miss.category]
                return is_split or is_lost or not edited.isdisjoint(map(text_of, miss.sources))
            has_grown = [new.counts[x] > old.counts[x] for x in (_key(miss), miss.category)]
            return has_grown[0] and (is_split or has_grown[1])

        return _costliest([*filter(is_new, new.among(after))], "")

    def former_misses(self, parts: Sequence[Launch]) -> list[Cause]:
        return _costliest([*self._old_misses.among(parts)], "they were apart ")

    def breaks(self) -> list[Cause]:
        """The graph breaks that only the side with more breaks has."""
        fewer, more = sorted((self.old.rank, self.new.rank), key=lambda x: len(x.graph_breaks))
        incidents = more.breaks or [Incident(x, None) for x in more.graph_breaks if x]
        reasons = Counter(map(_bare, more.graph_breaks)) - Counter(map(_bare, fewer.graph_breaks))
        found = [x for x in incidents if _bare(x.reason) in reasons]
        found = _not_among(found, fewer.breaks) or found
        lead = "because" if more is self.new.rank else "it broke because"
        if not all(fewer.graph_breaks) and len({x.source for x in found}) > 1:
            lead = "perhaps because"  # A golden file counts its breaks, but does not name them.
        # Each line keeps its last reason, which is the one that tells of a skipped frame.
        reason_at = {x.source or x.reason: x for x in found}
        return [_told(lead, x) for x in reason_at.values()][:_LINES_NAMED]

    def guards(self) -> list[Cause]:
        old, new = self.old.rank, self.new.rank
        failed = new.failed_guards or [Incident(x, None) for x in new.recompiles]
        found = _not_among(failed, old.failed_guards) or failed
        return [_told("because this guard failed", x) for x in found[:_LINES_NAMED]]


def _edited_lines(
    old: Lines, new: Lines, before: Sequence[Launch], after: Sequence[Launch]
) -> dict[str, list[str]]:
    """The edited lines with the ops that each has added. The line that added most is first."""
    was, now = old.uses(before), new.uses(after)
    lines: dict[str, list[str]] = {}
    if not old.texts:
        # Without the old lines, only an op that these launches did not have is surely new.
        known = {op for launch in before for op in launch.ops}
        for use in (x for x in now if x.lines and x.op not in known):
            if new.launches_with[use.op] > old.launches_with[use.op]:
                lines.setdefault(use.lines[0], []).append(use.op)
    else:
        gained = Counter(x.op for x in now) - Counter(x.op for x in was)
        kept = {(x.op, *map(text_of, x.lines)) for x in was}
        for use in now:
            is_kept = (use.op, *map(text_of, use.lines)) in kept and use.op not in gained
            if not is_kept and (line := _new_line(old, new, use)):
                lines.setdefault(line, []).extend([use.op] * (use.op in gained))
    ranked = sorted(lines.items(), key=lambda x: -len(x[1]))
    return {x: sorted(set(ops)) for x, ops in ranked if ops or not ranked[0][1]}


def _new_line(old: Lines, new: Lines, use: Use) -> str | None:
    """The edited line that is to blame for an op, if any.

    That is the op's own line if it is new. If that line only computes more, a new caller comes
    first.
    """
    if not use.lines:
        return None
    if (text := text_of(use.lines[0])) not in old.texts:
        return use.lines[0]
    # Ops have other names in eager than in a graph.
    was, now = ((text in side.in_eager, text in side.compiled) for side in (old, new))
    if (any(was) and was != now) or new.ops[text, use.op] <= old.ops[text, use.op]:
        return None
    return next((x for x in use.lines if text_of(x) not in old.texts), use.lines[0])


class _Misses:
    """A rank's misses, found by their launches."""

    def __init__(self, rank: RankPlan) -> None:
        self.counts = Counter[Hashable]()
        self._by_first: dict[int, list[tuple[Missed, set[int]]]] = {}
        for graph in rank.graphs:
            for miss in (x for x in graph.missed if x.accesses):
                self.counts.update((_key(miss), miss.category))
                self._add(graph, miss)

    def _add(self, graph: Graph, miss: Missed) -> None:
        launches = [graph.launches[access.launch] for access in miss.accesses]
        if miss.category == "async_tp":
            # For async TP, the collective may be the only launch that has changed.
            launches = [x for x in launches if x.kind == "collective"] or launches
        self._by_first.setdefault(id(launches[0]), []).append((miss, set(map(id, launches))))

    def among(self, launches: Sequence[Launch]) -> Iterator[Missed]:
        ids = set(map(id, launches))
        for launch in launches:
            yield from (miss for miss, own in self._by_first.get(id(launch), ()) if own <= ids)


def _key(miss: Missed) -> Hashable:
    return miss.category, *map(text_of, miss.sources)


def _costliest(misses: list[Missed], lead: str) -> list[Cause]:
    ranked = sorted(misses, key=lambda x: (x.category != "async_tp", x.shared, -x.bytes))
    return [Cause(f"{lead}because ({x.category}): {x.reason}", (*x.sources,)) for x in ranked[:1]]


def _bare(reason: str) -> str:
    return _WHERE.sub("", reason)


def _not_among(incidents: Sequence[Incident], others: Sequence[Incident]) -> list[Incident]:
    known = {(_bare(x.reason), text_of(x.source)) for x in others}
    return [x for x in incidents if (_bare(x.reason), text_of(x.source)) not in known]


def _told(lead: str, incident: Incident) -> Cause:
    if incident.source:
        source = incident.source
        return Cause(f"{lead}: {_bare(incident.reason)}", (source,), text_of(source))
    return Cause(f"{lead}: {incident.reason}")
