"""Work that ran outside the compiled graphs: totals for each op, and how they changed."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from ..common.text import count, megabytes, short_source
from .details import details_of
from .launch import Launch
from .model import Eager, RankPlan

_LINES_SHOWN = 4


def by_op(works: Iterable[Eager]) -> list[Eager]:
    """Total the work by op, without lines, so that moving code changes nothing.

    Only collectives keep their order.
    """
    totals: dict[tuple[str, str], Eager] = {}
    for work in works:
        blank = dataclasses.replace(work, times=0, bytes=0, source=None, reason="")
        total = totals.setdefault((work.op, details_of(work)), blank)
        total.times += work.times
        total.bytes += work.bytes
    ops = [total for _, total in sorted(totals.items()) if total.kind != "collective"]
    return [*ops, *(total for total in totals.values() if total.kind == "collective")]


def works_of(launches: Iterable[Launch]) -> list[Eager]:
    """Launches outside the graphs, each as a total of one call."""
    return [
        Eager(
            x.ops[0], x.kind, 1, x.bytes, x.dtypes or [], x.group, x.reduce_op, x.source, x.reason
        )
        for x in launches
    ]


def with_most_eager_work(ranks: Sequence[RankPlan]) -> RankPlan:
    """The first of `ranks`, with each op as the rank that runs it most has it."""
    if ranks[0].eager is None or len(ranks) == 1:
        return ranks[0]
    most: dict[tuple[str, str], list[Eager]] = {}
    for rank in ranks:
        own: dict[tuple[str, str], list[Eager]] = {}
        for work in rank.eager_between_graphs:
            own.setdefault((work.op, details_of(work)), []).append(work)
        most |= {op: max(most.get(op, []), works, key=_amount) for op, works in own.items()}
    return dataclasses.replace(ranks[0], eager=[x for works in most.values() for x in works])


def _amount(works: list[Eager]) -> tuple[int, int, int]:
    return sum(work.times for work in works), sum(work.bytes for work in works), len(works)


def eager_lines(rank: RankPlan) -> Iterator[str]:
    totals = by_op(rank.eager_between_graphs)
    if not totals:
        yield "eager: nothing"
    elif rank.counts_whole_run:
        yield f"eager: {count(len(totals), 'op')}"
    else:
        yield f"eager: {count(sum(total.times for total in totals), 'call')}"
    for x in totals:
        often = x.op if rank.counts_whole_run else f"{x.times}x {x.op} ({x.bytes:,} bytes)"
        yield f"  {x.kind:<10} {often}: {details_of(x)}"


def explained(works: Iterable[Eager], limit: int | None = _LINES_SHOWN) -> Iterator[str]:
    """Yield what each line ran in eager and why Dynamo left it out, the costliest line first."""
    lines: dict[tuple[str | None, str], list[Eager]] = {}
    for work in works:
        lines.setdefault((work.source, work.reason), []).append(work)
    ranked = sorted(lines.items(), key=lambda line: -sum(work.bytes for work in line[1]))
    for (source, reason), found in ranked[:limit]:
        ops = ", ".join(f"{x.times}x {x.op}" for x in by_op(found))
        yield f"{ops} ({megabytes(sum(work.bytes for work in found))})"
        yield from [f"  {short_source(source)}"] if source else []
        yield from [f"  because: {reason}"] if reason else []
    if limit is not None and len(ranked) > limit:
        yield f"and {count(len(ranked) - limit, 'more line')}"


def grown(old: list[Eager], new: list[Eager], counted: bool, noise: float) -> list[Eager]:
    """The entries of `new` whose op is new, or runs more often or on more bytes than in `old`."""
    before = {(total.op, details_of(total)): total for total in by_op(old)}

    def has_grown(total: Eager) -> bool:
        was = before.get((total.op, details_of(total)))
        is_more = was and (total.times > was.times or total.bytes > (1 + noise) * was.bytes)
        return not was or (counted and bool(is_more))

    ops = {(total.op, details_of(total)) for total in by_op(new) if has_grown(total)}
    return [work for work in new if (work.op, details_of(work)) in ops]
