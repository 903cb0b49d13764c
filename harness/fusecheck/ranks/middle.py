"""Noticing a middle rank that differs, on a described GPU, without compiling every rank.

The first and the last rank are compiled. The others are only traced, and one of each kind that
traces otherwise than those two is then compiled as well.
"""

from collections.abc import Collection, Mapping, Sequence

from ..plan.outline import rank_groups
from ..targets.outcome import Done

_MOST_TRACED = 14


def ranks_to_trace(world_size: int, captured: Collection[int]) -> list[int]:
    """The uncaptured ranks to trace.

    If there are too many, we prefer the first node's, and those that can begin a group along a
    dimension of a mesh.
    """
    others = [rank for rank in range(world_size) if rank not in captured]
    if len(others) > _MOST_TRACED:
        others.sort(key=lambda rank: (rank >= 8 and world_size % rank != 0, rank))
    return sorted(others[:_MOST_TRACED])


def note_on_unchecked(
    world_size: int, compiled: Collection[int], traced: Mapping[int, Done | None]
) -> list[str]:
    told = (rank for rank, answer in traced.items() if _kind(answer))
    rest = world_size - len({*compiled, *told})
    return [f"{rest} of the {world_size} ranks were neither compiled nor traced"] * (rest > 0)


def ranks_to_compile(compiled: Sequence[Done], traced: Mapping[int, Done | None]) -> list[int]:
    """Ranks whose tracing failed count as one kind."""
    kinds: dict[tuple[int, int | None] | None, int] = {}
    for rank, answer in sorted(traced.items()):
        if not (answer and _kind(answer) and any(_is_like(answer, x) for x in compiled)):
            kinds.setdefault(_kind(answer), rank)
    return sorted(kinds.values())


def _kind(answer: Done | None) -> tuple[int, int | None] | None:
    if answer is None or answer.fingerprint is None:
        return None
    return (answer.fingerprint, answer.graph_runs)


def _is_like(traced: Done, compiled: Done) -> bool:
    runs = compiled.graph_runs
    return traced.fingerprint == compiled.fingerprint and runs in (None, traced.graph_runs)


def with_those_that_differ(answers: Sequence[Done], suspects: Sequence[Done]) -> list[Done]:
    """A suspect that adds nothing to the outline was a false alarm, and is dropped."""
    kept = list(answers)
    for suspect in suspects:
        joined = sorted([*kept, suspect], key=lambda answer: answer.plan.rank)
        before, after = (rank_groups([x.plan for x in side]).keys() for side in (kept, joined))
        if before != after or _collectives(suspect) not in map(_collectives, kept):
            kept = joined
    return kept


def _collectives(answer: Done) -> list[tuple[str, int]]:
    return [(each.signature, len(each.group)) for each in answer.plan.collectives]
