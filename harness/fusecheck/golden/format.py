"""The text of a golden file: one section for each distinct plan, headed by its torch releases."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NoReturn

from ..errors import FusecheckError
from ..scheduler.releases import release_of

FORMAT = 1
_FIRST_LINE = re.compile(r"fusecheck golden (\d+)")
_SECTION = re.compile(r"== torch (\d+\.\d+(?:, \d+\.\d+)*)")
_GRAPH = re.compile(
    r"(?:inference|forward|backward) graph(?:, recompiled)?: (\d+) launch(?:es)?, "
    r"\d+ kernels?, \d+ allocations?, peak [\d,]+ bytes"
)
_LAUNCH = re.compile(r"  \w+ +\[.*\] .+ \([\d,]+ bytes\)")
_REMARK = re.compile(r"graph breaks: \d+|ranks? \d+(?:, \d+)*:")
_MERGE_MARKER = re.compile(r"(<{7}|={7}|>{7}|\|{7})( .*)?")


@dataclass
class Golden:
    plans: dict[str, str] = field(default_factory=dict)
    """The outline of the plan on each release."""

    def nearest(self, release: str) -> str:
        """`release` if listed. Of two that are equally near, the older: upgrades start there."""

        def distance(other: str) -> tuple[int, int, tuple[int, int]]:
            ours, theirs = release_of(release), release_of(other)
            return abs(ours[0] - theirs[0]), abs(ours[1] - theirs[1]), theirs

        return min(self.plans, key=distance)

    def __str__(self) -> str:
        sections: dict[str, list[str]] = {}
        for release in sorted(self.plans, key=release_of):
            sections.setdefault(self.plans[release], []).append(release)
        parts = (f"\n== torch {', '.join(names)}\n{plan}\n" for plan, names in sections.items())
        return f"fusecheck golden {FORMAT}\n" + "".join(parts)

    @classmethod
    def parse(cls, content: bytes, name: str) -> Golden:
        return _Parser(name).parse(content)


class _Parser:
    def __init__(self, name: str) -> None:
        self.name, self.number = name, 1
        self.sections: list[tuple[list[str], list[str]]] = []
        self.launches_due = 0

    def parse(self, content: bytes) -> Golden:
        try:
            lines = [line.rstrip() for line in content.decode("utf-8-sig").splitlines()]
        except UnicodeDecodeError:
            self._damaged("it is not UTF-8 text")
        for self.number, line in enumerate(lines, 1):
            if _MERGE_MARKER.fullmatch(line):
                self._damaged("it has unresolved merge markers")
        self.number = 1
        if not lines or not (first := _FIRST_LINE.fullmatch(lines[0])):
            self._damaged(f"it does not start with 'fusecheck golden {FORMAT}'")
        if int(first[1]) > FORMAT:
            raise FusecheckError(
                f"the golden file {self.name} has format {first[1]}, which is newer than "
                f"this fusecheck reads ({FORMAT}): upgrade fusecheck"
            )
        for self.number, line in enumerate(lines[1:], 2):
            if line:
                self._read(line)
        self._end_section()
        if not self.sections:
            self._damaged("it has no plan")
        return Golden({r: "\n".join(body) for releases, body in self.sections for r in releases})

    def _read(self, line: str) -> None:
        if section := _SECTION.fullmatch(line):
            self._end_section()
            releases = section[1].split(", ")
            if twice := {r for listed, _ in self.sections for r in listed}.intersection(releases):
                self._damaged(f"torch {min(twice)} has two sections")
            self.sections.append((releases, []))
            return
        if self.sections and _LAUNCH.fullmatch(line):
            self.launches_due -= 1
        elif self.sections and ((graph := _GRAPH.fullmatch(line)) or _REMARK.fullmatch(line)):
            self._end_graph()
            self.launches_due = int(graph[1]) if graph else 0
        else:
            self._damaged(f"cannot read {line[:60]!r}")
        self.sections[-1][1].append(line)

    def _end_graph(self) -> None:
        if self.launches_due:
            problem = "fewer" if self.launches_due > 0 else "more"
            self._damaged(f"a graph lists {problem} launches than it counts")

    def _end_section(self) -> None:
        self._end_graph()
        if self.sections and not self.sections[-1][1]:
            self._damaged("a section is empty")

    def _damaged(self, problem: str) -> NoReturn:
        raise FusecheckError(
            f"the golden file {self.name} is damaged at line {self.number}: {problem}\n"
            "Restore it, or delete it and update. It may hold other releases' plans, "
            "so an update will not overwrite it."
        )
