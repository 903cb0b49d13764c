"""The user's lines behind a rank's launches."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .launch import Launch
from .model import Graph, RankPlan

_PLACE = re.compile(r".*?:\d+: (?=\S)")


class Use(NamedTuple):
    """One op that a launch computes."""

    op: str
    lines: tuple[str, ...]
    """Its own line and then its callers'. Empty if they are not known."""


def text_of(source: str | None) -> str:
    """A line is known by its text, since its number and its folder change for other reasons."""
    found = _PLACE.match(source or "")
    return (source or "")[found.end() if found else 0 :]


def use_of(graph: Graph, position: int) -> Use:
    op = graph.dataflow[position]
    callers = (graph.callers[at] for at in op.callers if 0 <= at < len(graph.callers))
    return Use("".join(op.names[:1]), (op.source, *callers) if op.source else ())


class Lines:
    def __init__(self, rank: RankPlan) -> None:
        self.rank = rank
        self.graphs = {id(x): graph for graph in rank.graphs for x in graph.launches}
        """By the id of a launch."""
        self.ops = Counter[tuple[str, str]]()
        """How often each line's text computes each op in a step."""
        eager = rank.step.eager_and_further() if rank.step else []
        self.ops.update((text_of(x.source), x.ops[0]) for x in eager if x.source and x.ops)
        self.in_eager = {text for text, _ in self.ops}
        self.compiled: set[str] = set()
        for graph in rank.graphs:
            for op in (op for op in graph.dataflow if op.source):
                self.ops[text_of(op.source), "".join(op.names[:1])] += max(1, graph.times)
                self.compiled.add(text_of(op.source))
        callers = {text_of(line) for graph in rank.graphs for line in graph.callers}
        self.texts = self.in_eager | self.compiled | callers
        """Empty for a golden file or a log."""
        self.launches_with = Counter(op for x in (*rank.launches(), *eager) for op in x.ops)

    def uses(self, launches: Iterable[Launch]) -> list[Use]:
        """An op that several kernels compute counts once."""
        found: dict[object, Use] = {}
        for number, launch in enumerate(launches):
            if (graph := self.graphs.get(id(launch))) and graph.dataflow:
                found |= {(id(graph), at): use_of(graph, at) for at in launch.computes}
            else:
                lines = (launch.source,) if launch.source else ()
                found |= {(number, op): Use(op, lines) for op in launch.ops}
        return list(found.values())

    def signature(self, launch: Launch) -> frozenset[str]:
        """What tells it from a launch that does the same for another line."""
        return frozenset(text_of(line) for use in self.uses([launch]) for line in use.lines)

    def main_line(self, launches: Sequence[Launch]) -> str | None:
        """The one with the most ops, in the largest launch that has any."""
        for launch in sorted(launches, key=lambda x: -x.bytes):
            if lines := Counter(x.lines[0] for x in self.uses([launch]) if x.lines):
                return lines.most_common(1)[0][0]
        return next(filter(None, map(self._line_beside, launches)), None)

    def _line_beside(self, launch: Launch) -> str | None:
        """An op that a pass has made has no line, but those that take its result do."""
        graph, own = self.graphs.get(id(launch)), set(launch.computes)
        takers = (op for op in (graph.dataflow if graph else ()) if not own.isdisjoint(op.inputs))
        return next((op.source for op in takers if op.source), None)
