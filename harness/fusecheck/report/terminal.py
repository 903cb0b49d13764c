"""A Plan, and stock beside fixed, for a terminal."""

from collections.abc import Iterable, Iterator

from ..outline import outline
from ..plan import Plan


def explanation(plan: Plan) -> str:
    return "\n".join([title(plan), "", outline(plan), "", *_remarks(plan)])


def title(plan: Plan) -> str:
    facts = f"target {plan.target}, torch {plan.torch}, world size {plan.world_size}"
    return f"{case_name(plan)}: {facts}, {plan.scheduler} scheduler"


def case_name(plan: Plan) -> str:
    settings = [f"{name}={value}" for name, value in {**plan.params, **plan.config}.items()]
    return plan.workload + (f"({', '.join(settings)})" if settings else "")


def _remarks(plan: Plan) -> Iterator[str]:
    yield from (f"graph break: {reason}" for reason in dict.fromkeys(plan.ranks[0].graph_breaks))
    yield from (f"recompiled because: {reason}" for reason in plan.ranks[0].recompiles)
    if len(plan.ranks) > 1:
        some = " and ".join(str(rank.rank) for rank in plan.ranks)
        which = "all ranks" if len(plan.ranks) == plan.world_size else f"ranks {some}"
        yield f"{which} agree" if plan.ranks_agree else "the ranks' plans differ"
    if plan.matches_eager is not None:
        yield "results match eager" if plan.matches_eager else "results differ from eager"
    yield from plan.notes


def side_by_side(runs: Iterable[tuple[str, int, str, int, int]]) -> list[str]:
    """A table of the cases that ran under both schedulers.

    Each run is its case's name, world size, scheduler, kernel count and the kernels' bytes.
    """
    cases: dict[tuple[str, int], dict[str, str]] = {}
    for name, world_size, scheduler, kernels, moved in runs:
        cases.setdefault((name, world_size), {})[scheduler] = f"{kernels:>3} {moved / 1e6:9.1f} MB"
    both = {key: cells for key, cells in sorted(cases.items()) if len(cells) == 2}
    if not both:
        return []
    width = max(len(name) for name, _ in both)
    lines = [f"{'kernels and their traffic':<{width}}  ranks  {'stock':>16}  {'fixed':>16}"]
    for (name, world_size), cells in both.items():
        lines.append(f"{name:<{width}}  {world_size:>5}  {cells['stock']}  {cells['fixed']}")
    return lines
