"""Which launch of one side is which launch of the other."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from ..common.sequences import align
from .launch import Launch
from .lines import Lines
from .outline import launch_line

Key = Callable[[Launch], Hashable]


@dataclass
class Pairing:
    pairs: list[tuple[Launch, Launch]]
    gone: list[Launch]
    come: list[Launch]
    places: dict[int, int]
    """For each unpaired launch's id, the old position of the pair that precedes it."""


def keys_of_equals(old: Lines, new: Lines) -> list[Key]:
    """Keys that pair equal launches by their lines first, so a new line's launch is left over."""

    def with_lines(launch: Launch) -> Hashable:
        return launch_line(launch), (old if id(launch) in old.graphs else new).signature(launch)

    return [with_lines, launch_line] if old.texts and new.texts else [launch_line]


def pair_up(old: Sequence[Launch], new: Sequence[Launch], keys: Sequence[Key]) -> Pairing:
    """Pair the launches by each key in turn. A key sees only what earlier keys left unpaired."""
    partners: dict[int, int] = {}
    for key in keys:
        taken = set(partners.values())
        olds = [at for at in range(len(old)) if at not in taken]
        news = [at for at in range(len(new)) if at not in partners]
        distinct = {id(x): x for x in (*(old[at] for at in olds), *(new[at] for at in news))}
        found = {number: key(launch) for number, launch in distinct.items()}
        sides = [found[id(old[at])] for at in olds], [found[id(new[at])] for at in news]
        partners |= {news[j]: olds[i] for i, j in _equal_positions(*sides)}
    taken = set(partners.values())
    before = [*accumulate((at if at in taken else -1 for at in range(len(old))), max)]
    places = {id(x): before[at] for at, x in enumerate(old) if at not in taken}
    latest = -1
    for at, launch in enumerate(new):
        latest = partners.get(at, latest)
        if at not in partners:
            places[id(launch)] = latest
    return Pairing(
        [(old[partners[at]], new[at]) for at in sorted(partners)],
        [x for at, x in enumerate(old) if at not in taken],
        [x for at, x in enumerate(new) if at not in partners],
        places,
    )


def _equal_positions(old: list[Hashable], new: list[Hashable]) -> Iterator[tuple[int, int]]:
    """Pair equal keys: first those that have kept their order, and then those that have moved."""
    gone: dict[Hashable, deque[int]] = {}
    come: list[int] = []
    for same, these, those in align(old, new):
        olds, news = range(these.start, these.stop), range(those.start, those.stop)
        if same:
            yield from zip(olds, news, strict=True)
        else:
            come += news
            for at in olds:
                gone.setdefault(old[at], deque()).append(at)
    yield from ((gone[new[at]].popleft(), at) for at in come if gone.get(new[at]))
