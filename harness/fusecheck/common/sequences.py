"""Lining up two sequences, and finding what repeats in one."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

_WINDOW = 8192


def align(old: Sequence[Hashable], new: Sequence[Hashable]) -> Iterator[tuple[bool, slice, slice]]:
    """Cover both with pairs of stretches, and tell for each pair whether the two are equal.

    difflib pairs the longest common block first. Among repeated layers that is often a block of
    other layers, which makes one changed launch look like hundreds.
    """
    i = j = 0
    for same, steps in itertools.groupby(_steps_by_windows(old, new), lambda step: step == (1, 1)):
        olds, news = map(sum, zip(*steps, strict=True))
        yield same, slice(i, i + olds), slice(j, j + news)
        i, j = i + olds, j + news


def _steps_by_windows(
    old: Sequence[Hashable], new: Sequence[Hashable]
) -> Iterator[tuple[int, int]]:
    """The table grows with the square of the length, so long sequences are lined up in parts."""
    i = j = 0
    while min(len(old) - i, len(new) - j) > _WINDOW:
        window = _steps(old[i : i + _WINDOW], new[j : j + _WINDOW])
        for step in itertools.islice(window, _WINDOW // 2):
            yield step
            i, j = i + step[0], j + step[1]
    yield from _steps(old[i:], new[j:])


def _steps(old: Sequence[Hashable], new: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """Walk a longest common subsequence, whose table has one integer for a row."""
    places: dict[Hashable, int] = {}
    for bit, item in enumerate(reversed(new)):
        places[item] = places.get(item, 0) | 1 << bit
    # Bit j - 1 of rows[i] is set if the last i of `old` have no use for the j-th last of `new`.
    rows = [(1 << len(new)) - 1]
    for item in reversed(old):
        matches = rows[-1] & places.get(item, 0)
        rows.append(((rows[-1] + matches) | (rows[-1] - matches)) & rows[0])
    i, j = len(old), len(new)
    while i or j:
        if i and j and old[-i] == new[-j]:
            step = 1, 1
        else:
            step = (0, 1) if j and rows[i] >> (j - 1) & 1 else (1, 0)
        yield step
        i, j = i - step[0], j - step[1]


_PERIODS_TRIED = 40


@dataclass(frozen=True)
class Run:
    start: int
    length: int
    times: int


def runs(items: Sequence[Hashable]) -> list[Run]:
    """Cover `items` with blocks, each repeated as often as possible."""
    places: dict[Hashable, list[int]] = {}
    for at, item in reversed(list(enumerate(items))):
        places.setdefault(item, []).append(at)
    found, start = [], 0
    while start < len(items):
        later = places[items[start]]
        while later and later[-1] <= start:
            later.pop()
        best = Run(start, 1, 1)
        for again in reversed(later[-_PERIODS_TRIED:]):
            length, end = again - start, again
            while end < len(items) and items[end] == items[end - length]:
                end += 1
            times = (end - start) // length
            if length * (times - 1) > best.length * (best.times - 1):
                best = Run(start, length, times)
        found.append(best)
        start += best.length * best.times
    return found
