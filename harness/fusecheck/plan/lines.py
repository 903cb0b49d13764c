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
    """The op's own line, and then its callers' lines. Empty if they are not known."""


def text_of(source: str | None) -> str:
    """A line's text without its place, since numbers and folders change for other reasons."""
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
        """The graph of each launch, by the launch's id."""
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
        """The text of every line with a launch. It is empty for a golden file or a log."""
        self.launches_with = Counter(op for x in (*rank.launches(), *eager) for op in x.ops)

    def uses(self, launches: Iterable[Launch]) -> list[Use]:
        """The ops that the launches compute. An op that several kernels compute counts once."""
        found: dict[object, Use] = {}
        for number, launch in enumerate(launches):
            if (graph := self.graphs.get(id(launch))) and graph.dataflow:
                found |= {(id(graph), at): use_of(graph, at) for at in launch.computes}
            else:
                lines = (launch.source,) if launch.source else ()
                found |= {(number, op): Use(op, lines) for op in launch.ops}
        return list(found.values())

    def signature(self, launch: Launch) -> frozenset[str]:
        """The launch's lines, which tell it from a launch that does the same for another line."""
        return frozenset(text_of(line) for use in self.uses([launch]) for line in use.lines)

    def main_line(self, launches: Sequence[Launch]) -> str | None:
        """The line with the most ops in the largest launch that has any lines."""
        for launch in sorted(launches, key=lambda x: -x.bytes):
            if lines := Counter(x.lines[0] for x in self.uses([launch]) if x.lines):
                return lines.most_common(1)[0][0]
        return next(filter(None, map(self._line_beside, launches)), None)

    def _line_beside(self, launch: Launch) -> str | None:
        """The line of an op that uses the launch's result, since ops made by a pass have none."""
        graph, own = self.graphs.get(id(launch)), set(launch.computes)
        takers = (op for op in (graph.dataflow if graph else ()) if not own.isdisjoint(op.inputs))
        return next((op.source for op in takers if op.source), None)
