"""Launches that went and came: which split, which fused, and what else took their place."""

from collections import deque
from collections.abc import Iterator, Sequence

from ..common.text import count, megabytes, short_source
from .change import SETBACK, Change, by_price, by_rule
from .details import differences
from .launch import Launch
from .model import Graph, Missed


def detail_changes(old: Launch, new: Launch) -> Iterator[Change]:
    for rule, what in differences(old, new):
        told = f"this launch {what}", [str(new)], [old], [new]
        is_priced = rule in ("", SETBACK)
        yield by_price(*told, leaning=bool(rule)) if is_priced else by_rule(rule, *told)


def regroupings(
    gone: list[Launch], come: list[Launch], olds: Sequence[Graph], news: Sequence[Graph]
) -> Iterator[Change]:
    were_apart, are_apart = _Reasons(olds), _Reasons(news)
    for whole, parts in (splits := _covered(gone, come)):
        cost = _bytes(parts) - whole.bytes
        summary = f"this kernel split into {len(parts)}, costing {megabytes(cost)}"
        details = [str(whole), *(f"into {part}" for part in parts), *are_apart.between(parts)]
        yield by_rule("split", summary, details, [whole], parts)
    told = [launch for whole, parts in splits for launch in (whole, *parts)]
    gone, come = without(gone, told), without(come, told)
    for whole, parts in (fusions := _covered(come, gone)):
        saving = _bytes(parts) - whole.bytes
        summary = f"{len(parts)} kernels fused into one, " + (
            f"saving {megabytes(saving)}" if saving >= 0 else f"costing {megabytes(-saving)}"
        )
        apart = were_apart.between(parts, "they were apart ")
        yield by_price(summary, [*map(str, parts), f"into {whole}", *apart], parts, [whole])
    told = [launch for whole, parts in fusions for launch in (whole, *parts)]
    gone, come = without(gone, told), without(come, told)
    if len(gone) == len(come):
        for old, new in zip(gone, come, strict=True):
            yield from detail_changes(old, new) if old.kind == new.kind else ()
    elif (wide := _in_fp64(come)) and not _in_fp64(gone):
        yield by_rule("wider float", "this launch works in fp64", [str(wide[0])])
    if gone or come:
        summary = f"{count(len(gone), 'launch', 'launches')} became {len(come)}"
        lines = dict.fromkeys([*(f"- {x}" for x in gone), *(f"+ {x}" for x in come)])
        yield by_price(summary, [*lines, *are_apart.between(come)], gone, come)


def _in_fp64(launches: list[Launch]) -> list[Launch]:
    return [launch for launch in launches if "fp64" in (launch.dtypes or ())]


def _covered(wholes: list[Launch], parts: list[Launch]) -> list[tuple[Launch, list[Launch]]]:
    wholes, parts = ([x for x in launches if x.is_kernel] for launches in (wholes, parts))
    if len(parts) <= len(wholes):
        return []
    found = coverings([set(x.ops) for x in wholes], [set(x.ops) for x in parts])
    return [(wholes[whole], [parts[at] for at in pieces]) for whole, pieces in found]


class _Reasons:
    """The misses of some graphs, found by their launches."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        self._misses: dict[int, list[tuple[int, Missed, set[int]]]] = {}
        for number, graph in enumerate(graphs):
            for miss in graph.missed:
                launches = [id(graph.launches[access.launch]) for access in miss.accesses]
                for first in launches[:1]:
                    self._misses.setdefault(first, []).append((number, miss, set(launches)))

    def between(self, parts: Sequence[Launch], lead: str = "") -> Iterator[str]:
        """For each graph, the costliest miss among `parts`."""
        ids, by_graph = set(map(id, parts)), dict[int, list[Missed]]()
        for number, miss, launches in (x for part in parts for x in self._misses.get(id(part), ())):
            if launches <= ids:
                by_graph.setdefault(number, []).append(miss)
        for misses in by_graph.values():
            miss = min(misses, key=lambda miss: (miss.shared, -miss.bytes))
            yield f"{lead}because ({miss.category}): {miss.reason}"
            yield from (f"  {short_source(source)}" for source in miss.sources)


def without(launches: Sequence[Launch], others: Sequence[Launch]) -> list[Launch]:
    ids = set(map(id, others))
    return [launch for launch in launches if id(launch) not in ids]


def _bytes(launches: Sequence[Launch]) -> int:
    return sum(launch.bytes for launch in launches)


def coverings(wholes: list[set[str]], parts: list[set[str]]) -> list[tuple[int, list[int]]]:
    """The positions of each whole whose ops are spread over several parts, and of those parts."""
    free: dict[frozenset[str], deque[int]] = {}
    for at, ops in enumerate(parts):
        free.setdefault(frozenset(ops), deque()).append(at)
    found, taken = [], set[int]()
    for position, ops in enumerate(wholes):
        # A kernel that is split off may gain an op or two, such as a copy.
        fitting = {x for x in free if free[x] and 2 * len(x & ops) > len(x - {"copy"})}
        # Of parts with the same ops, only the first adds any. Another may follow a piece directly.
        candidates = deque(sorted(free[x][0] for x in fitting))
        pieces, covered = list[int](), set[str]()
        while candidates:
            at = candidates.popleft()
            follows = pieces and at == pieces[-1] + 1 and parts[at] != parts[pieces[0]]
            spare = len(parts) - len(taken) - len(pieces) >= len(wholes) - position
            if not parts[at] & ops <= covered or (follows and spare):
                pieces.append(at)
                covered |= parts[at]
                is_free = at + 1 < len(parts) and at + 1 not in taken and at + 1 not in candidates
                if is_free and frozenset(parts[at + 1]) in fitting:
                    candidates.appendleft(at + 1)
        for at in pieces:
            taken.add(at)
            free[frozenset(parts[at])].remove(at)
        if len(pieces) > 1:
            found.append((position, pieces))
    return found
