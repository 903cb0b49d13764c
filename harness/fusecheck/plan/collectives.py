"""Finding ranks whose collectives come in different orders, which would hang or mix up data."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ..common.errors import RankError
from ..common.text import name_ranks
from .model import Launch, RankPlan

Members = tuple[int, ...]


def by_group(launches: Iterable[Launch]) -> dict[Members, list[str]]:
    sequences: dict[Members, list[str]] = {}
    for launch in launches:
        if launch.group:
            sequences.setdefault(tuple(launch.group), []).append(_signature(launch))
    return sequences


def _signature(launch: Launch) -> str:
    name = launch.ops[0].strip("_").removesuffix("_out")
    same_size_everywhere = name.startswith(("all_reduce", "all_gather", "reduce_scatter"))
    if same_size_everywhere and re.fullmatch(r"\d+( x \d+)*", launch.size):
        return f"{name} of {math.prod(map(int, launch.size.split(' x ')))} elements"
    return name


def check_order(sequences: Mapping[int, Sequence[str]]) -> None:
    """Compares as far as each goes, since graph breaks can cut one sequence at different places."""
    for position in range(max(map(len, sequences.values()), default=0)):
        at = {rank: calls[position] for rank, calls in sequences.items() if position < len(calls)}
        if len({_kind(call) for call in at.values()}) == 1:
            at = {rank: call for rank, call in at.items() if call != _kind(call)}
        if len(set(at.values())) > 1:
            usual = Counter(at.values()).most_common(1)[0][0]
            orders: dict[str, list[int]] = {}
            for rank, calls in sequences.items():
                orders.setdefault(", ".join(calls[: position + 4]), []).append(rank)
            raise RankError(
                min(rank for rank, call in at.items() if call != usual),
                "the ranks' plans have their collectives in different orders",
                "\n".join(f"{name_ranks(ranks)}: {order}" for order, ranks in orders.items()),
            )


def _kind(signature: str) -> str:
    return signature.partition(" of ")[0]


def check_plans(ranks: Sequence[RankPlan]) -> None:
    """The same check for plans that were not run. Graphs must pair up for it to mean anything."""
    if len({len(rank.graphs) for rank in ranks}) > 1:
        return
    for graphs in zip(*(rank.graphs for rank in ranks), strict=True):
        groups = {r.rank: by_group(graph.launches) for r, graph in zip(ranks, graphs, strict=True)}
        for members in dict.fromkeys(members for found in groups.values() for members in found):
            check_order({rank: x[members] for rank, x in groups.items() if members in x})
