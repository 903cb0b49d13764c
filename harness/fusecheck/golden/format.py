"""The text of a golden file: one section for each distinct plan, headed by its torch releases."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..common.errors import FusecheckError
from ..plan.details import DETAILED, WHOLE_STEP
from . import folded, labelled
from .lines import Numbered, Unreadable
from .reader import GRAPH, read_ranks

FORMAT = 5
"""2 adds folding by labels, 3 calls, 4 details, and 5 the whole step and folding in place.

A file gets the lowest that can hold it.
"""
_FIRST_LINE = re.compile(r"fusecheck golden (\d{1,9})")
_RELEASES = r"\d+\.\d+(?: with \w+ \d+\.\d+)?"
_SECTION = re.compile(rf"== torch ({_RELEASES}(?:, {_RELEASES})*)")
_HAS_DETAILS = re.compile(r"^eager: | bytes\): ", re.MULTILINE)
_HAS_STEP = re.compile(r"^step: ", re.MULTILINE)
_MERGE_MARKER = re.compile(r"(<{7,}|={7,}|>{7,}|\|{7,})( .*)?")


@dataclass
class Golden:
    plans: dict[str, str] = field(default_factory=dict)
    """The outline of the plan on each release, unfolded."""

    def nearest(self, release: str) -> str:
        """`release` if listed. On a tie the older wins, as the release being left."""

        def distance(other: str) -> list[int]:
            ours, theirs = _numbers(release), _numbers(other)
            return [*(abs(x - y) for x, y in zip(ours, theirs, strict=True)), *theirs]

        return min(self.plans, key=distance)

    def __str__(self) -> str:
        releases: dict[str, list[str]] = {}
        for release in sorted(self.plans, key=_numbers):
            releases.setdefault(self.plans[release], []).append(release)
        texts = {plan: folded.fold(plan) for plan in releases}
        needed = max((format_of(x) if x == texts[x] else FORMAT for x in texts), default=1)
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


def torch_of(releases: str) -> str:
    """`2.11 with vllm 0.26` -> `2.11`."""
    return releases.partition(" ")[0]


def _numbers(releases: str) -> list[int]:
    """The releases as numbers. The engine's come first, since it decides more than torch does."""
    found = [*map(int, re.findall(r"\b\d+", releases)), 0, 0]
    return [*found[2:4], *found[:2]]


def has_calls(outline: str) -> bool:
    return any(graph[4] for graph in GRAPH.finditer(outline))


def format_of(outline: str) -> int:
    """The lowest format that can hold `outline`, folding aside."""
    if _HAS_STEP.search(outline):
        return WHOLE_STEP
    return DETAILED if _HAS_DETAILS.search(outline) else 3 if has_calls(outline) else 1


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
        if not (body := folded.unfold(labelled.unfold(written))):
            raise Unreadable(number, "a section is empty")
        read_ranks(body)
        plans |= dict.fromkeys(releases, "\n".join(line for _, line in body))
    return plans
