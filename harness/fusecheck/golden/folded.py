"""A long outline with its repeats written in place. It loses nothing.

Lines that follow each other several times stand once, behind bars, under `32 times:`. Layers
seldom repeat exactly, so a stretch that stood earlier is named: `as in forward graph 2, 5 to 19`.
"""

import re
from collections.abc import Iterator, Sequence

from ..common.sequences import runs
from .lines import LONGEST, Numbered, Unreadable

_SHORT = 32
"""An outline of up to this many lines reads best as it is."""
_LEAST_NAMED, _PLACES_TRIED, _DEEPEST = 4, 16, 32
_TIMES = re.compile(r"( *)(\d{1,9}) times:")
_EARLIER = re.compile(r"  as (?:in ([\w ]+)|above), (\d{1,9}) to (\d{1,9})")
_NAME = re.compile(r"[\w ]*")
Block = tuple[str, ...]
"""A heading, and the indented lines under it."""


def fold(outline: str) -> str:
    if outline.count("\n") < _SHORT:
        return outline
    blocks = [tuple(block.split("\n")) for block in re.split(r"\n(?! )", outline)]
    return "\n".join(_Folder().blocks(blocks))


def _name_of(heading: str) -> str:
    return next(_NAME.finditer(heading))[0]


class _Folder:
    def __init__(self) -> None:
        self._latest: dict[str, Block] = {}
        """A name stands for the last block that had it."""
        self._places: dict[Block, list[tuple[Block, int]]] = {}
        """Where each short stretch of lines has stood."""

    def blocks(self, blocks: Sequence[Block]) -> Iterator[str]:
        for run in runs(blocks):
            part = blocks[run.start : run.start + run.length]
            if run.times > 1:
                yield f"{run.times} times:"
                yield from (f"| {line}" for line in self.blocks(part))
            else:
                yield part[0][0]
                yield from self._lines(part[0], 1, len(part[0]))
                self._latest[_name_of(part[0][0])] = part[0]

    def _lines(self, block: Block, start: int, end: int) -> Iterator[str]:
        found = {start + run.start: run for run in runs(block[start:end])}
        at = start
        while at < end:
            run, (length, place) = found.get(at), self._earlier(block, at, end)
            repeated = run.length * run.times if run and run.length * (run.times - 1) > 1 else 0
            if not repeated:  # A stretch must not end within a repeat, which would hide it.
                inside = (
                    x - at
                    for x in range(at + 1, at + length)
                    if x in found and x + found[x].length * found[x].times > at + length
                )
                length = next(inside, length)
            if length >= max(_LEAST_NAMED, repeated):
                earlier, first = place
                name = "above" if earlier is block else f"in {_name_of(earlier[0])}"
                yield f"  as {name}, {first} to {first + length - 1}"
                at += length
            elif run and repeated:
                yield f"  {run.times} times:"
                yield from (f"  | {x[2:]}" for x in self._lines(block, at, at + run.length))
                at += repeated
            else:
                self._places.setdefault(block[at : at + _LEAST_NAMED], []).append((block, at))
                yield block[at]
                at += 1

    def _earlier(self, block: Block, at: int, end: int) -> tuple[int, tuple[Block, int]]:
        """The longest stretch from `at` that has stood before, and where."""
        best = 0, (block, 0)
        for earlier, first in self._places.get(block[at : at + _LEAST_NAMED], ())[:_PLACES_TRIED]:
            if earlier is block or self._latest.get(_name_of(earlier[0])) is earlier:
                most = min(end - at, (at if earlier is block else len(earlier)) - first)
                length = next((n for n in range(most) if earlier[first + n] != block[at + n]), most)
                best = max(best, (length, (earlier, first)), key=lambda x: x[0])
        return best


def unfold(lines: Sequence[Numbered]) -> list[Numbered]:
    unfolder = _Unfolder()
    unfolder.read(lines, 0)
    return unfolder.lines


class _Unfolder:
    def __init__(self) -> None:
        self.lines: list[Numbered] = []
        self._heading = 0
        self._earlier: dict[str, tuple[int, int]] = {}
        """Where each finished block starts and ends."""

    def read(self, lines: Sequence[Numbered], depth: int) -> None:
        at = 0
        while at < len(lines):
            (number, line), at = lines[at], at + 1
            if repeat := _TIMES.fullmatch(line):
                bar = f"{repeat[1]}| "
                ends = (x for x in range(at, len(lines)) if not lines[x][1].startswith(bar))
                body = lines[at : next(ends, len(lines))]
                if not body or depth > _DEEPEST:
                    raise Unreadable(number, "a repeat has no lines, or too many within it")
                start, at = len(self.lines), at + len(body)
                self.read([(n, repeat[1] + x.removeprefix(bar)) for n, x in body], depth + 1)
                self._add(number, self.lines[start:], int(repeat[2]) - 1)
            elif earlier := _EARLIER.fullmatch(line):
                own = self._heading, len(self.lines)
                start, end = self._earlier.get(earlier[1], (0, 0)) if earlier[1] else own
                first, last = start + int(earlier[2]), start + int(earlier[3])
                if not start < first <= last < end:
                    raise Unreadable(number, f"there are no such lines: {line.strip()[:60]!r}")
                self._add(number, self.lines[first : last + 1])
            else:
                self._add(number, [(number, line)])

    def _add(self, number: int, lines: Sequence[Numbered], times: int = 1) -> None:
        if times < 0 or len(self.lines) + len(lines) * times > LONGEST:
            raise Unreadable(number, f"a plan has from 1 to {LONGEST:,} launches")
        for line in [*lines] * times:
            if not line[1].startswith(" ") and self.lines:
                name = _name_of(self.lines[self._heading][1])
                self._earlier[name] = self._heading, len(self.lines)
                self._heading = len(self.lines)
            self.lines.append(line)
