"""Reading an outline back, into as much of a plan as it tells."""

import dataclasses
import re
from collections.abc import Sequence
from itertools import islice

from ..plan import Eager, Graph, Launch, RankPlan
from ..plan.details import read_details
from ..plan.outline import FURTHER
from ..plan.step import Event, Inputs, Memory, Step
from .lines import Numbered, Unreadable

GRAPH = re.compile(
    r"((inference|forward|backward) graph(?: \d{1,9})?)(, recompiled)?(?:, (\d{1,18}) calls?)?: "
    r"(\d+) launch(?:es)?, \d+ kernels?, (\d+) allocations?, peak (\d[\d,]*) bytes(?:; (.+))?"
)
_CUDA_GRAPHS = re.compile(r"in (\d{1,9}) CUDA graphs?")
_TOKENS = re.compile(r"for (\d{1,18})(?: to (\d{1,18}))? tokens")
_LAUNCH = re.compile(r"  (\w+) +\[(.*)\] (.*) \((\d[\d,]*) bytes\)(?:: (.+))?")
_STEP = re.compile(
    r"step: (\d{1,18}) launch(?:es)?(?:, peak about (\d[\d,]*) bytes in tensors(, does not fit)?)?"
    r"(, partly unseen)?(?:, (\d{1,9}) inputs? of (\d[\d,]*) elements)?"
)
_EVENT = re.compile(r"(.*?)(?:; stream (\d{1,9}))?(; overlapped)?")
_EAGER = re.compile(r"eager: (?:nothing|(\d{1,18}) (call|op)s?)")
_EAGER_OP = re.compile(
    r"  (eager|collective) +(?:(\d{1,18})x )?(\S+?)(?: \((\d[\d,]*) bytes\))?: (.+)"
)
_BREAKS = re.compile(r"graph breaks: (\d{1,6})")
_RANKS = re.compile(r"ranks? (\d+(?:, \d+)*):")


def ranks_of(outline: str) -> list[RankPlan]:
    """If the outline's ranks agree, rank 0 stands for all."""
    return read_ranks(list(enumerate(outline.split("\n"), 1)))


def read_ranks(lines: Sequence[Numbered]) -> list[RankPlan]:
    blocks: list[list[Numbered]] = []
    for line in lines:
        if not blocks or not line[1].startswith(" "):
            blocks.append([])
        blocks[-1].append(line)
    groups: list[tuple[str, _Rank]] = []
    for heading, *body in blocks:
        named = _RANKS.fullmatch(heading[1])
        if named or not groups:
            groups.append((named[1] if named else "0", _Rank()))
        if not named:
            groups[-1][1].read(heading, body)
        elif body:
            raise _cannot_read(body[0])
    ranks = [
        dataclasses.replace(rank.plan, rank=int(name))
        for names, rank in groups
        for name in names.split(", ")
    ]
    return sorted(ranks, key=lambda rank: rank.rank)


class _Rank:
    def __init__(self) -> None:
        self.plan = RankPlan(0, [])
        self._positions: dict[str, int] = {}

    def read(self, heading: Numbered, body: Sequence[Numbered]) -> None:
        number, text = heading
        if graph := GRAPH.fullmatch(text):
            self._graph(graph, number, body)
        elif step := _STEP.fullmatch(text):
            self._step(step, number, body)
        elif text == FURTHER and self.plan.step:
            self.plan.step.further = [_launch(line)[0] for line in body]
        elif eager := _EAGER.fullmatch(text):
            self.plan.eager, self.plan.counts_whole_run = [*map(_eager, body)], eager[2] == "op"
            if sum(work.times or 1 for work in self.plan.eager) != int(eager[1] or 0):
                raise Unreadable(number, "the eager ops that follow do not add up to this")
        elif (breaks := _BREAKS.fullmatch(text)) and not body:
            self.plan.graph_breaks = [""] * int(breaks[1])
        else:
            raise _cannot_read(body[0] if breaks else heading)

    def _graph(self, heading: re.Match[str], number: int, body: Sequence[Numbered]) -> None:
        name, phase, again, calls, due, allocations, peak, conditions = heading.groups()
        read = [*map(_launch, body)]
        graph = Graph(phase, [x for x, _ in read], int(allocations), _number(peak), bool(again))
        _check_count("a graph", len(read), int(due), number)
        for position, (launch, beside) in enumerate(read):
            later = (at for at in range(position + 1, len(read)) if _computes(read[at][0]))
            launch.wait = max((at + 1 for at in islice(later, beside)), default=None)
        for condition in conditions.split("; ") if conditions else ():
            if pieces := _CUDA_GRAPHS.fullmatch(condition):
                graph.cuda_graphs = int(pieces[1])
            elif tokens := _TOKENS.fullmatch(condition):
                graph.tokens = [int(tokens[1]), int(tokens[2] or tokens[1])]
            elif condition.startswith("CUDA graphs skip: "):
                graph.not_in_cuda_graphs = condition.partition(": ")[2]
            elif condition.startswith("if "):
                graph.guards.append(condition[3:])
            else:
                raise _cannot_read((number, condition))
        if calls:
            graph.calls, self.plan.steps = int(calls), 1
        self._positions.setdefault(f"  {name}", len(self.plan.graphs))
        self.plan.graphs.append(graph)

    def _step(self, heading: re.Match[str], number: int, body: Sequence[Numbered]) -> None:
        events = {text: self._event((at, text)) for text, at in {x: n for n, x in body}.items()}
        self.plan.step = Step.of(events[text] for _, text in body)
        self.plan.step.is_partial = bool(heading[4])
        self.plan.step.inputs = Inputs(int(heading[5]), _number(heading[6])) if heading[5] else None
        if heading[2]:
            self.plan.step.memory = Memory(0, 0, _number(heading[2]), fits=not heading[3])
        _check_count("the step", sum(1 for _ in self.plan.launched()), int(heading[1]), number)

    def _event(self, line: Numbered) -> Event:
        if not (found := _EVENT.fullmatch(line[1])):
            raise _cannot_read(line)
        what, stream, overlapped = found.groups()
        graph = self._positions.get(what)
        launch = _launch((line[0], what))[0] if graph is None else None
        return Event(launch, graph, int(stream or 0), bool(overlapped))


def _launch(line: Numbered) -> tuple[Launch, int]:
    """Parse a launch, and the number of launches that it overlaps."""
    if not (found := _LAUNCH.fullmatch(line[1])):
        raise _cannot_read(line)
    kind, size, ops, moved, details = found.groups()
    launch = Launch(kind, ops.split(", ") if ops else [], _number(moved), size)
    return launch, _details(details, launch, line[0]) if details else 0


def _computes(launch: Launch) -> bool:
    return launch.kind != "collective" or launch.is_matmul


def _eager(line: Numbered) -> Eager:
    if not (op := _EAGER_OP.fullmatch(line[1])):
        raise _cannot_read(line)
    work = Eager(op[3], op[1], int(op[2] or 0), _number(op[4] or "0"))
    _details(op[5], work, line[0])
    return work


def _details(text: str, work: Launch | Eager, number: int) -> int:
    try:
        return read_details(text, work)
    except ValueError:
        raise _cannot_read((number, text)) from None


def _check_count(what: str, found: int, due: int, number: int) -> None:
    if found != due:
        problem = "fewer" if found < due else "more"
        raise Unreadable(number, f"{what} lists {problem} launches than it counts")


def _cannot_read(line: Numbered) -> Unreadable:
    return Unreadable(line[0], f"cannot read {line[1][:60]!r}")


def _number(text: str) -> int:
    return int(text.replace(",", ""))
