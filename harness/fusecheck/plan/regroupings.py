"""Launches that went and came: which split, which fused, and what else took their place."""

from collections import deque
from collections.abc import Iterator, Sequence

from ..common.text import count, listed, megabytes
from .blame import Blame
from .change import HOST, SETBACK, Change, by_price, by_rule
from .details import differences
from .launch import PAGEABLE, SYNCS, Launch
from .lines import text_of
from .pairing import Pairing

ASYNC_TP = "async TP"
Group = tuple[list[Launch], list[Launch]]


def detail_changes(old: Launch, new: Launch) -> Iterator[Change]:
    for rule, what in differences(old, new):
        told = f"this launch {what}", [str(new)], [old], [new]
        is_priced = rule in ("", SETBACK)
        change = by_price(*told, leaning=bool(rule)) if is_priced else by_rule(rule, *told)
        change.topic, change.delays = what, HOST * (SYNCS in what or PAGEABLE in what)
        change.precedence = int(SYNCS in what and SYNCS in new.traits)
        yield change


def regroupings(left: Pairing, blame: Blame) -> Iterator[Change]:
    gone, come, topics = left.gone, left.come, dict[frozenset[str], str]()
    for whole, parts in (splits := _covered(gone, come)):
        summary = f"this kernel split into {len(parts)}, {_traffic([whole], parts)}"
        details = [str(whole), *(f"into {part}" for part in parts)]
        change = by_rule("split", summary, details, [whole], parts)
        change.causes = blame.misses([whole], parts, is_split=True)
        change.topic = _topic([whole], blame) or str(whole)
        topics |= {frozenset(part.ops): change.topic for part in parts}
        yield change
    told = [launch for whole, parts in splits for launch in (whole, *parts)]
    gone, come = without(gone, told), without(come, told)
    for whole, parts in (fusions := _covered(come, gone)):
        summary = f"{len(parts)} kernels fused into one, {_traffic(parts, [whole])}"
        change = by_price(summary, [*map(str, parts), f"into {whole}"], parts, [whole])
        change.causes, change.topic = blame.former_misses(parts), _topic(parts, blame)
        yield change
    told = [launch for whole, parts in fusions for launch in (whole, *parts)]
    gone, come = without(gone, told), without(come, told)
    for olds, news in _by_place(gone, come, left.places):
        change = _replacement(olds, news, blame)
        # A kernel that seems gone may have joined a piece of another kernel that split.
        if not news and olds[0].is_kernel:
            pieces = (x for x in topics if 2 * len(x.intersection(olds[0].ops)) > len(olds[0].ops))
            change.topic = next((topics[x] for x in pieces), change.topic)
        yield change
    if len(gone) == len(come):
        for old, new in zip(gone, come, strict=True):
            yield from detail_changes(old, new) if old.kind == new.kind else ()
    elif (wide := _in_fp64(come)) and not _in_fp64(gone):
        change = by_rule("wider float", "this launch works in fp64", [str(wide[0])])
        change.after = wide[:1]
        yield change


def _traffic(old: Sequence[Launch], new: Sequence[Launch]) -> str:
    more = _bytes(new) - _bytes(old)
    is_cost = more > 0 or (not more and len(new) > len(old))
    return f"{'costing' if is_cost else 'saving'} {megabytes(abs(more))}"


def _topic(gone: Sequence[Launch], blame: Blame) -> str:
    """The topic that groups the kernels of one line, since their pieces are hard to tell apart."""
    line = blame.old.main_line([x for x in gone if x.is_kernel])
    return f"the kernels of {text_of(line)}" if line else ""


def _by_place(gone: list[Launch], come: list[Launch], places: dict[int, int]) -> Iterator[Group]:
    """Launches that went, with those that took their place or are much like them."""
    groups: dict[int, Group] = {}
    kernels: dict[frozenset[str], list[int]] = {}
    for launch in come:
        groups.setdefault(places[id(launch)], ([], []))[1].append(launch)
        if launch.is_kernel:
            kernels.setdefault(frozenset(launch.ops), []).append(places[id(launch)])
    for launch in gone:
        here, ops = places[id(launch)], set(launch.ops)
        like = max(kernels, key=lambda x: len(x & ops) / len(x | ops), default=frozenset[str]())
        is_like = launch.is_kernel and 2 * len(like & ops) > len(like | ops)
        place = min(kernels[like], key=lambda x: abs(x - here)) if is_like else here
        groups.setdefault(place, ([], []))[0].append(launch)
    for olds, news in groups.values():
        if [x.kind for x in olds] == [x.kind for x in news]:
            yield from (([old], [new]) for old, new in zip(olds, news, strict=True))
        else:
            yield olds, news


def _replacement(gone: list[Launch], come: list[Launch], blame: Blame) -> Change:
    lines = dict.fromkeys([*(f"- {x}" for x in gone), *(f"+ {x}" for x in come)])
    change = by_price(f"{count(len(gone), 'launch', 'launches')} became {len(come)}", [*lines])
    change.before, change.after, change.topic = gone, come, _topic(gone, blame)
    change.causes = blame.misses(gone, come) + blame.copies(come) * (not gone)
    fused = [[x.ops[0] for x in side if x.is_async_tp] for side in (gone, come)]
    if len(fused[0]) != len(fused[1]):
        is_lost = len(fused[0]) > len(fused[1])
        how = "has lost its fusion" if is_lost else "has gained the fusion"
        change.summary = f"{ASYNC_TP} {how} {listed(dict.fromkeys(fused[not is_lost]))}"
        change.topic, change.precedence = ASYNC_TP, 1
    elif blame.exact:
        change.summary = _what_changed(gone, come) or change.summary
    change.leaning = int(blame.exact and _has_become_a_reduction(gone, come, blame))
    change.delays = HOST * (len({any(SYNCS in x.traits for x in y) for y in (gone, come)}) > 1)
    return change


def _has_become_a_reduction(gone: list[Launch], come: list[Launch], blame: Blame) -> bool:
    """Whether a new op has made a pointwise kernel a reduction.

    That moves no more bytes, so a golden file's price can miss it.
    """
    if [x.kind for x in (*gone, *come)] != ["pointwise", "reduction"] or not gone or not come:
        return False
    added = set(come[0].ops) - set(gone[0].ops)
    is_new = any(blame.new.launches_with[op] > blame.old.launches_with[op] for op in added)
    return is_new and set(gone[0].ops) <= set(come[0].ops) and come[0].bytes >= gone[0].bytes


def _what_changed(gone: list[Launch], come: list[Launch]) -> str | None:
    was, now = ({op: None for x in side for op in x.ops} for side in (gone, come))
    added, lost = listed(x for x in now if x not in was), listed(x for x in was if x not in now)
    if not gone and all(x.is_copy for x in come):
        copies = "a new copy moves" if len(come) == 1 else f"{len(come)} new copies move"
        return f"{copies} {megabytes(_bytes(come))}"
    if not gone and all(SYNCS in x.traits for x in come):
        return f"the host now waits for the GPU: {added}"
    if not gone:
        return f"{count(len(come), 'new launch', 'new launches')}: {added}"
    if not come:
        return f"{count(len(gone), 'launch is', 'launches are')} gone: {lost}"
    if len(gone) == len(come) == 1:
        what = "this kernel" if come[0].is_kernel and gone[0].is_kernel else "this launch"
        if added and lost:
            return f"{what} now computes {added}, in place of {lost}"
        if added or lost:
            return f"{what} {'now also' if added else 'no longer'} computes {added or lost}"
        return f"{what} is now of the kind {come[0].kind}, not {gone[0].kind}"
    return added and f"{count(len(gone), 'launch', 'launches')} became {len(come)}, with {added}"


def _in_fp64(launches: list[Launch]) -> list[Launch]:
    return [launch for launch in launches if "fp64" in (launch.dtypes or ())]


def _covered(wholes: list[Launch], parts: list[Launch]) -> list[tuple[Launch, list[Launch]]]:
    wholes, parts = ([x for x in launches if x.is_kernel] for launches in (wholes, parts))
    if len(parts) <= len(wholes):
        return []
    found = coverings([set(x.ops) for x in wholes], [set(x.ops) for x in parts])
    return [(wholes[whole], [parts[at] for at in pieces]) for whole, pieces in found]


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
