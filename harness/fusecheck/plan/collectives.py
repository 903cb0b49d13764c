"""Finding ranks whose collectives do not match, which would hang or mix up data."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ..common.errors import RankError
from ..common.text import name_ranks
from .launch import Launch
from .model import Collective, Graph, RankPlan

Members = tuple[int, ...]
MOST_RECORDED = 20_000
"""A rank's later collectives are left out of `RankPlan.collectives`."""
_KINDS = {
    "all_reduce": re.compile(r"all_?reduce"),
    "all_gather": re.compile(r"all_?gather"),
    "reduce_scatter": re.compile(r"reduce_?scatter"),
    "all_to_all": re.compile(r"all_?to_?all"),
}
_POINT_TO_POINT = re.compile(r"send|recv|p2p")


def signature(op: str, reduce_op: str | None, elements: int | None) -> str:
    """A text that is the same for a collective's functional, in-place and eager forms."""
    name = op.strip("_")
    name = next((kind for kind, pattern in _KINDS.items() if pattern.match(name)), name)
    is_same_everywhere = name in ("all_reduce", "all_gather", "reduce_scatter")
    size = f" of {elements} elements" * (is_same_everywhere and elements is not None)
    return name + f" ({reduce_op})" * bool(reduce_op) + size


def involves_all_members(op: str) -> bool:
    return not _POINT_TO_POINT.search(op)


def started_by(graph: Graph) -> Iterator[Collective]:
    for at, launch in enumerate(graph.launches):
        if launch.group and involves_all_members(launch.ops[0]):
            later = graph.launches[at + 1 : launch.wait or 0]
            may_outlive_graph = launch.wait == len(graph.launches)
            in_flight = None if may_outlive_graph and later else sum(bool(x.group) for x in later)
            yield Collective(_signature_of(launch), launch.group, in_flight)


def by_group(launches: Iterable[Launch]) -> dict[Members, list[str]]:
    sequences: dict[Members, list[str]] = {}
    for launch in launches:
        if launch.group:
            sequences.setdefault(tuple(launch.group), []).append(_signature_of(launch))
    return sequences


def _signature_of(launch: Launch) -> str:
    is_static = re.fullmatch(r"\d+( x \d+)*", launch.size)
    elements = math.prod(map(int, launch.size.split(" x "))) if is_static else None
    return signature(launch.ops[0], launch.reduce_op, elements)


def check_order(sequences: Mapping[int, Sequence[str]]) -> None:
    """Raise RankError if the ranks order their collectives differently.

    Each is compared only as far as it goes, since graph breaks can cut one sequence at different
    places.
    """
    for position in range(max(map(len, sequences.values()), default=0)):
        at = {rank: calls[position] for rank, calls in sequences.items() if position < len(calls)}
        if len({_kind(call) for call in at.values()}) == 1:
            at = {rank: call for rank, call in at.items() if call != _kind(call)}
        if len(set(at.values())) > 1:
            usual = Counter(at.values()).most_common(1)[0][0]
            orders: dict[str, list[int]] = {}
            for rank, calls in sequences.items():
                orders.setdefault(", ".join(calls[max(0, position - 4) : position + 4]), []).append(
                    rank
                )
            raise RankError(
                min(rank for rank, call in at.items() if call != usual),
                "the ranks' plans have their collectives in different orders",
                "\n".join(f"{name_ranks(ranks)}: {order}" for order, ranks in orders.items()),
            )


def _kind(signature: str) -> str:
    return signature.partition(" of ")[0]


def check_plans(ranks: Sequence[RankPlan]) -> None:
    """Raise RankError if running these plans would hang or mix up data."""
    seen = {rank.rank: rank.collectives for rank in ranks if rank.eager is not None}
    is_whole = all(len(started) < MOST_RECORDED for started in seen.values())
    groups: dict[Members, dict[int, list[str]]] = {}
    for rank, started in seen.items():
        for each in started:
            members = tuple(sorted(each.group))
            groups.setdefault(members, {x: [] for x in members if x in seen})
            groups[members].setdefault(rank, []).append(each.signature)
    for members, sequences in groups.items():
        check_order(sequences)
        if is_whole:
            _check_counts(members, sequences)
    if is_whole:
        _check_for_deadlock(seen)


def _check_counts(members: Members, sequences: Mapping[int, Sequence[str]]) -> None:
    usual = Counter(map(len, sequences.values())).most_common(1)[0][0]
    if odd := [rank for rank, calls in sequences.items() if len(calls) != usual]:
        ours, longest = len(sequences[odd[0]]), max(sequences.values(), key=len)
        raise RankError(
            odd[0],
            f"the ranks would hang: rank {odd[0]} starts {ours} collectives in the group of "
            f"{name_ranks(members)}, where others start {usual}",
            f"the first without a partner: {longest[min(ours, usual)]}",
        )


def _check_for_deadlock(ranks: Mapping[int, Sequence[Collective]]) -> None:
    """Play the ranks against each other, and raise RankError if they get stuck.

    Each goes on until it waits for a collective that some member has not yet started.
    """
    done = dict.fromkeys(ranks, 0)
    started: dict[int, Counter[Members]] = {rank: Counter() for rank in ranks}
    waits: dict[int, dict[int, list[tuple[Collective, int]]]] = {rank: {} for rank in ranks}

    def blocker(rank: int) -> Collective | None:
        for each, number in waits[rank].get(done[rank], ()):
            members = tuple(sorted(each.group))
            if any(started[x][members] < number for x in members if x in ranks):
                return each
        return None

    while movable := [x for x in ranks if done[x] < len(ranks[x]) and not blocker(x)]:
        for rank in movable:
            each = ranks[rank][done[rank]]
            started[rank][members := tuple(sorted(each.group))] += 1
            done[rank] += 1
            if each.in_flight is not None:
                due = waits[rank].setdefault(done[rank] + each.in_flight, [])
                due.append((each, started[rank][members]))
    if stuck := {rank: waited for rank in ranks if (waited := blocker(rank))}:
        # Blame the rank whose order of groups is the rarest.
        orders = {rank: tuple(len(x.group) for x in ranks[rank]) for rank in stuck}
        counts = Counter(orders.values())
        raise RankError(
            min(stuck, key=lambda rank: counts[orders[rank]]),
            "the ranks would deadlock: they use their groups in different orders",
            "\n".join(
                f"rank {rank} waits for {each.signature} among {name_ranks(each.group)}"
                for rank, each in stuck.items()
            ),
        )
