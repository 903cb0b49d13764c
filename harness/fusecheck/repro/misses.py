"""A script that shows one of a plan's missed fusions."""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from ..common.errors import FusecheckError, UsageError
from ..common.text import count
from ..plan import Graph, Missed, Plan
from ..plan.listing import INPUT, OPAQUE, OUTPUT, Listing, is_torchs_op
from ..plan.outline import rank_groups
from ..report.misses import Entry, fixable_misses
from .cut import Cut
from .script import script_of
from .shrink import Budget, shrink
from .surroundings import anchors, surroundings
from .trials import Trials
from .written import Written, way_to_run

_BUDGET = Budget(trials=40, seconds=35, patience=6)
_MAIN = "compiled(*inputs())", 'print(metrics.generated_kernel_count, "kernels on", device)'
_NAME_OF_A_SIZE = re.compile(r"[A-Za-z_][\w.]*(\[[^\]]*\][\w.]*)*(\(\d*\))?")


def choose_miss(plan: Plan, number: int) -> Entry:
    """Misses count from 1, in the order in which `explain` shows them."""
    if plan.is_imported or plan.is_profiled:
        raise UsageError(
            "a log or a profile does not tell why a fusion was missed: "
            "give --repro a workload, or a plan that fusecheck saved"
        )
    firsts = {ranks[0] for ranks in rank_groups(plan.ranks).values()}
    entries = [x for rank in plan.ranks if rank.rank in firsts for x in fixable_misses(rank.graphs)]
    if not entries:
        raise UsageError("there is no fixable miss to reproduce")
    if not 1 <= number <= len(entries):
        there = count(len(entries), "fixable miss", "fixable misses")
        raise UsageError(f"there is no miss {number}: the plan has {there}")
    if not entries[number - 1].graph.listing:
        raise UsageError("the plan does not list the ops of this miss's graph: record it again")
    return entries[number - 1]


def reproduce_miss(plan: Plan, entry: Entry, trials: Trials) -> Written:
    try:
        return _Search(plan, entry, trials).written()
    except (ValueError, LookupError, TypeError, SyntaxError, RecursionError) as error:
        raise FusecheckError(f"the plan's list of ops is damaged: {error}") from None


class _Search:
    def __init__(self, plan: Plan, entry: Entry, trials: Trials) -> None:
        self._plan, self._graph, self._miss, self._trials = plan, entry.graph, entry.miss, trials
        self._listing = _checked(Listing.unpack(entry.graph.listing))
        self._traits = _traits(entry.graph, entry.miss)
        self._kept_traits = frozenset[Hashable]()
        launches = (entry.graph.launches[access.launch] for access in entry.miss.accesses)
        self._is_of_kernels = all(launch.is_kernel for launch in launches)

    def written(self) -> Written:
        first = self._first_that_shows()
        self._kept_traits = max((traits for traits, _ in self._alike(first)), key=len)
        needed = anchors(self._listing, self._miss)
        chain = shrink(first, lambda cut: any(self._alike(cut)), _BUDGET, needed)
        cut = self._smallest_that_is_repaired(chain)
        script = script_of(cut)
        seen, (_, miss) = self._trials.outcome(script), next(self._alike(cut))
        assert isinstance(seen, Plan)
        unit = ("kernel", "kernels") if self._is_of_kernels else ("launch", "launches")
        kernels = f"{count(self._count(seen), *unit)} under {seen.scheduler}"
        if (fixed := self._under_fixed(cut)) is not None:
            kernels += f", {fixed} under fixed"
        remarks = [
            f"A missed fusion ({miss.category}) on {miss.buffer}: {miss.reason}.",
            f"Seen by fusecheck with torch {seen.torch} for the {seen.device}: {kernels}.",
            *way_to_run(seen.device, seen.scheduler),
        ]
        return Written(script.text(remarks, _MAIN), f"the same {miss.category} miss, in {kernels}")

    def _first_that_shows(self) -> Cut:
        outcome = None
        for cut in surroundings(self._listing, self._graph, self._miss):
            outcome = self._trials.outcome(script_of(cut))
            if not isinstance(outcome, Plan):  # An engine's option may need the engine.
                cut = replace(cut, options=(), checks=())
            if any(self._alike(cut)):
                return cut
        why = "none of the parts of its graph that were tried shows it when compiled alone"
        if isinstance(outcome, FusecheckError):
            why += f"; the largest failed with {str(outcome).splitlines()[0]}"
        elif outcome and outcome.release != self._plan.release:
            why += f"; the plan is of torch {self._plan.release}, and this is {outcome.release}"
        raise FusecheckError(f"no script was written for the {self._miss.category} miss: {why}")

    def _alike(self, cut: Cut) -> Iterator[tuple[frozenset[Hashable], Missed]]:
        """The cut's misses that have the same cause, and all the traits that earlier cuts had."""
        outcome = self._trials.outcome(script_of(cut))
        for graph in outcome.graphs if isinstance(outcome, Plan) else ():
            for miss in graph.missed:
                shared = _traits(graph, miss) & self._traits
                if _cause(miss) == _cause(self._miss) and shared >= self._kept_traits:
                    yield shared, miss

    def _smallest_that_is_repaired(self, chain: Sequence[Cut]) -> Cut:
        """Shrinking can take away what makes a fusion possible, such as a check on a size."""

        def is_repaired(cut: Cut) -> bool:
            stock, fixed = self._trials.outcome(script_of(cut)), self._under_fixed(cut)
            return isinstance(stock, Plan) and fixed is not None and fixed < self._count(stock)

        if is_repaired(chain[-1]) or not is_repaired(chain[0]):
            return chain[-1]
        good, bad = 0, len(chain) - 1
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if is_repaired(chain[middle]) else (good, middle)
        return chain[good]

    def _under_fixed(self, cut: Cut) -> int | None:
        if self._trials.scheduler == "fixed":
            return None
        outcome = self._trials.outcome(script_of(cut), "fixed")
        return self._count(outcome) if isinstance(outcome, Plan) else None

    def _count(self, plan: Plan) -> int:
        return plan.kernel_count if self._is_of_kernels else len(plan.launches)


def _checked(listing: Listing) -> Listing:
    """A plan may come from anywhere, so it can name no function but an operator of torch's."""
    for node in (node for nodes in (listing.nodes, *listing.functions) for node in nodes):
        if node.op not in (INPUT, OUTPUT, OPAQUE) and not is_torchs_op(node.op):
            raise ValueError(f"{node.op!r:.40} is no op of torch's")
    return listing


def _cause(miss: Missed) -> Hashable:
    """The reason without the names of sizes, buffers and other kernels' ops, which will differ."""
    reason = re.sub(r"kernel \(.*?\)|\b[A-Za-z_]+\d\w*", "", miss.reason)
    if miss.category == "symbolic_size":
        reason = _nameless(miss.reason)
    return miss.category, miss.shared, miss.fixable, reason


def _traits(graph: Graph, miss: Missed) -> frozenset[Hashable]:
    launches = [graph.launches[access.launch] for access in miss.accesses]
    earlier, later = (set(launch.computes) for launch in (launches[0], launches[-1]))
    feeds = any(not (earlier - later).isdisjoint(graph.dataflow[op].inputs) for op in later)
    return frozenset(
        {
            ("feeds", feeds),
            ("kinds", *(launch.kind for launch in launches)),
            ("loops", *(_nameless(launch.size) for launch in launches)),
            ("indices", *(_nameless(access.index or "") for access in miss.accesses)),
        }
    )


def _nameless(text: str) -> str:
    """Terms are ordered by their names, so the order is left out too."""
    return " ".join(sorted(re.findall(r"\d+|//|%", _NAME_OF_A_SIZE.sub("", text))))
