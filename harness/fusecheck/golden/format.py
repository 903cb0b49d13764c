"""The text of a golden file: one section for each distinct plan, headed by its torch releases."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..common.errors import FusecheckError
from ..common.releases import release_of
from ..plan import Eager, Graph, Launch, RankPlan
from ..plan.details import read_details
from .folded import Numbered, Unreadable, fold, unfold

FORMAT = 4
"""2 adds folded sections, 3 calls, and 4 details. A file gets the lowest that can hold it."""
_FIRST_LINE = re.compile(r"fusecheck golden (\d{1,9})")
_SECTION = re.compile(r"== torch (\d+\.\d+(?:, \d+\.\d+)*)")
_GRAPH = re.compile(
    r"(inference|forward|backward) graph(, recompiled)?(?:, (\d{1,18}) calls?)?: "
    r"(\d+) launch(?:es)?, \d+ kernels?, (\d+) allocations?, peak (\d[\d,]*) bytes"
)
_LAUNCH = re.compile(r"  (\w+) +\[(.*)\] (.*) \((\d[\d,]*) bytes\)(?:: (.+))?")
_EAGER = re.compile(r"eager: (?:nothing|(\d{1,18}) (call|op)s?)")
_EAGER_OP = re.compile(
    r"  (eager|collective) +(?:(\d{1,18})x )?(\S+?)(?: \((\d[\d,]*) bytes\))?: (.+)"
)
_HAS_DETAILS = re.compile(r"^eager: | bytes\): ", re.MULTILINE)
_BREAKS = re.compile(r"graph breaks: (\d{1,6})")
_RANKS = re.compile(r"ranks? (\d+(?:, \d+)*):")
_MERGE_MARKER = re.compile(r"(<{7,}|={7,}|>{7,}|\|{7,})( .*)?")


@dataclass
class Golden:
    plans: dict[str, str] = field(default_factory=dict)
    """The outline of the plan on each release, unfolded."""

    def nearest(self, release: str) -> str:
        """`release` if listed. On a tie the older wins, as the release being left."""

        def distance(other: str) -> tuple[int, int, tuple[int, int]]:
            ours, theirs = release_of(release), release_of(other)
            return abs(ours[0] - theirs[0]), abs(ours[1] - theirs[1]), theirs

        return min(self.plans, key=distance)

    def __str__(self) -> str:
        releases: dict[str, list[str]] = {}
        for release in sorted(self.plans, key=release_of):
            releases.setdefault(self.plans[release], []).append(release)
        texts = {plan: fold(plan) for plan in releases}
        folded = any(text != plan for plan, text in texts.items())
        needed = 3 if any(map(has_calls, texts)) else 2 if folded else 1
        needed = 4 if any(map(has_details, texts)) else needed
        parts = (f"\n== torch {', '.join(releases[plan])}\n{texts[plan]}\n" for plan in texts)
        return f"fusecheck golden {needed}\n" + "".join(parts)

    @classmethod
    def parse(cls, content: bytes, name: str) -> Golden:
        try:
            return cls(_plans(_body(content, name)))
        except Unreadable as error:
            raise FusecheckError(
                f"the golden file {name} is damaged at line {error.number}: {error.problem}\n"
                "Restore it, or delete it and update. It may hold other releases' plans, "
                "so an update will not overwrite it."
            ) from None


def ranks_of(outline: str) -> list[RankPlan]:
    """As much of a plan as its outline tells. If its ranks agree, rank 0 stands for all."""
    return _ranks(list(enumerate(outline.split("\n"), 1)))


def has_calls(outline: str) -> bool:
    return any(graph[3] for graph in _GRAPH.finditer(outline))


def has_details(outline: str) -> bool:
    return bool(_HAS_DETAILS.search(outline))


def _body(content: bytes, name: str) -> list[Numbered]:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Unreadable(1, "it is not UTF-8 text") from None
    lines = [(at, line.rstrip()) for at, line in enumerate(text.splitlines(), 1) if line.strip()]
    for number, line in lines:
        if _MERGE_MARKER.fullmatch(line):
            raise FusecheckError(
                f"the golden file {name} has a conflict at line {number}: "
                "it has unresolved merge markers\n"
                "Take either side whole, then update on each release that the other side changed."
            )
    if not lines or not (first := _FIRST_LINE.fullmatch(lines[0][1])):
        raise Unreadable(1, "it does not start with 'fusecheck golden' and a format number")
    if int(first[1]) > FORMAT:
        raise FusecheckError(
            f"the golden file {name} has format {first[1]}, which is newer than "
            f"this fusecheck reads ({FORMAT}): upgrade fusecheck"
        )
    return lines[1:]


def _plans(lines: Sequence[Numbered]) -> dict[str, str]:
    sections: list[tuple[int, list[str], list[Numbered]]] = []
    for number, line in lines:
        if heading := _SECTION.fullmatch(line):
            sections.append((number, heading[1].split(", "), []))
        elif sections:
            sections[-1][2].append((number, line))
        else:
            raise Unreadable(number, f"cannot read {line[:60]!r}")
    if not sections:
        raise Unreadable(1, "it has no plan")
    plans: dict[str, str] = {}
    for number, releases, written in sections:
        if twice := plans.keys() & releases:
            raise Unreadable(number, f"torch {min(twice)} has two sections")
        if not (body := unfold(written)):
            raise Unreadable(number, "a section is empty")
        _ranks(body)
        plans |= dict.fromkeys(releases, "\n".join(line for _, line in body))
    return plans


def _ranks(lines: Sequence[Numbered]) -> list[RankPlan]:
    groups: list[tuple[str, RankPlan]] = []
    counted: list[tuple[int, int, Graph]] = []
    overlaps: list[tuple[Graph, int, int]] = []
    eager_totals: list[tuple[int, int, RankPlan]] = []
    for number, line in lines:
        named = _RANKS.fullmatch(line)
        if named or not groups:
            groups.append((named[1] if named else "0", RankPlan(0, [])))
        rank = groups[-1][1]
        if (launch := _LAUNCH.fullmatch(line)) and rank.graphs:
            kind, size, ops, moved, details = launch.groups()
            names = ops.split(", ") if ops else []
            rank.graphs[-1].launches.append(Launch(kind, names, _number(moved), size))
            if details and (beside := _read(details, rank.graphs[-1].launches[-1], number)):
                overlaps.append((rank.graphs[-1], len(rank.graphs[-1].launches) - 1, beside))
        elif heading := _EAGER.fullmatch(line):
            rank.eager, rank.counts_whole_run = [], heading[2] == "op"
            eager_totals.append((number, int(heading[1] or 0), rank))
        elif (op := _EAGER_OP.fullmatch(line)) and rank.eager is not None:
            rank.eager.append(Eager(op[3], op[1], int(op[2] or 0), _number(op[4] or "0")))
            _read(op[5], rank.eager[-1], number)
        elif graph := _GRAPH.fullmatch(line):
            phase, again, calls, launches, allocations, peak = graph.groups()
            rank.graphs.append(Graph(phase, [], int(allocations), _number(peak), bool(again)))
            if calls:
                rank.graphs[-1].calls, rank.steps = int(calls), 1
            counted.append((number, int(launches), rank.graphs[-1]))
        elif breaks := _BREAKS.fullmatch(line):
            rank.graph_breaks = [""] * int(breaks[1])
        elif not named:
            raise Unreadable(number, f"cannot read {line[:60]!r}")
    for number, due, each in counted:
        if len(each.launches) != due:
            problem = "fewer" if len(each.launches) < due else "more"
            raise Unreadable(number, f"a graph lists {problem} launches than it counts")
    for number, due, rank in eager_totals:
        if sum(work.times or 1 for work in rank.eager or ()) != due:
            raise Unreadable(number, "the eager ops that follow do not add up to this")
    for each, position, beside in overlaps:
        later = enumerate(each.launches[position + 1 :], position + 2)
        ends = [end for end, x in later if x.kind != "collective" or x.is_matmul]
        each.launches[position].wait = ends[:beside][-1] if ends else None
    ranks = [
        dataclasses.replace(rank, rank=int(name))
        for names, rank in groups
        for name in names.split(", ")
    ]
    return sorted(ranks, key=lambda rank: rank.rank)


def _read(details: str, work: Launch | Eager, number: int) -> int:
    try:
        return read_details(details, work)
    except ValueError:
        raise Unreadable(number, f"cannot read {details[:60]!r}") from None


def _number(text: str) -> int:
    return int(text.replace(",", ""))
