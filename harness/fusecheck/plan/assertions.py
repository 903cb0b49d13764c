"""The claims that a test can make about a Plan. Each must hold on every captured rank."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ..common.errors import UsageError, suggest
from ..common.files import write_atomically
from ..common.text import count, duration, megabytes, name_ranks
from . import filecheck, rules
from .categories import CATEGORIES
from .dataflow import Feed, answers_to, feeds
from .eager import explained
from .launch import CALL_KINDS, KERNEL_KINDS, Launch
from .memory import alive_at_peak, held_at_peak, peak_text
from .model import Graph, RankPlan, Totals
from .outline import launch_line, rank_groups
from .price.launches import Pricer
from .step import fullest_memory
from .text_diff import short_diff
from .verdict import judge

PHASES = ("inference", "forward", "backward")
_LISTED = 12


class PlanAssertions:
    ranks: list[RankPlan]
    if TYPE_CHECKING:

        @property
        def step(self) -> Totals: ...

        @property
        def pricer(self) -> Pricer: ...

    code_folder: Path | None

    def assert_kernel_count(
        self, expected: int, *, phase: str | None = None, kind: str | None = None
    ) -> None:
        """There are `expected` generated kernels, or that many launches of one `kind`."""
        __tracebackhide__ = True

        if kind not in (None, *KERNEL_KINDS, *CALL_KINDS):
            raise UsageError(f"no kind {kind!r}{suggest(str(kind), KERNEL_KINDS + CALL_KINDS)}")
        for rank, graphs in self._graphs(phase):
            launches = [launch for graph in graphs for launch in graph.launches]
            found = [x for x in launches if (x.kind == kind if kind else x.is_kernel)]
            if len(found) != expected:
                wanted = count(expected, f"{kind} kernel" if kind else "kernel")
                self._fail(rank, f"expected {wanted}, found {len(found)}", found)

    def assert_fused(self, producer: str, consumer: str, *, phase: str | None = None) -> None:
        """Every `producer` that feeds a `consumer` shares its launch. At least one must feed."""
        __tracebackhide__ = True
        for rank, graph, feed in self._feeds(producer, consumer, phase):
            if not feed.fused:
                halves = [graph.launches[i] for i in (feed.producer_launch, feed.consumer_launch)]
                message = f"{producer} and {consumer} are not fused: the work is split between"
                self._fail(rank, message, halves, _reasons(graph, feed))

    def assert_not_fused(self, producer: str, consumer: str, *, phase: str | None = None) -> None:
        """No `producer` that feeds a `consumer` shares its launch. At least one must feed."""
        __tracebackhide__ = True
        for rank, graph, feed in self._feeds(producer, consumer, phase):
            if feed.fused:
                launch = graph.launches[feed.consumer_launch]
                self._fail(rank, f"{producer} and {consumer} are fused in", [launch])

    def assert_missed(self, category: str, *, phase: str | None = None) -> None:
        """Some fusion was missed for a reason of this category."""
        __tracebackhide__ = True
        if category not in CATEGORIES:
            raise UsageError(f"no category {category!r}{suggest(category, CATEGORIES)}")
        for rank, graphs in self._graphs(phase):
            found = sorted({miss.category for graph in graphs for miss in graph.missed})
            if category not in found:
                self._fail(rank, f"no {category} miss; there are: {', '.join(found) or 'none'}")

    def assert_pass_matched(self, name: str, times: int | None = None) -> None:
        """The server's own pass `name` has matched at all, or just so many `times`."""
        __tracebackhide__ = True
        for rank in self.ranks:
            if not rank.server:
                raise UsageError("only a plan of the vLLM workload counts the matches of passes")
            if (found := rank.server.passes.get(name)) is None:
                on = ", ".join(rank.server.passes) or "none"
                self._fail(rank, f"the pass {name} did not run; those that did: {on}")
            if not found if times is None else found != times:
                wanted = f", not {times}" * (times is not None)
                self._fail(rank, f"the pass {name} matched {count(found, 'time')}{wanted}")

    def assert_collectives(self, *expected: str, phase: str | None = None) -> None:
        """Just these collectives run, in this order. `all_gather` names any of its forms."""
        __tracebackhide__ = True
        for rank, graphs in self._graphs(phase):
            found = _collectives(rank, graphs, with_eager=phase is None)
            if len(found) != len(expected) or not all(map(rules.has_word, found, expected)):
                wanted = ", ".join(expected) or "none"
                self._fail(rank, f"expected the collectives {wanted}; found {len(found)}", found)

    def kernels_per_layer(self, *, marker: str = "attention", phase: str | None = None) -> int:
        """The most generated kernels in a layer. `marker` names an op that each layer has once."""
        __tracebackhide__ = True
        return max(len(kernels) for _, _, kernels in self._fullest_layers(marker, phase))

    def assert_no_more_kernels_per_layer(
        self, other: PlanAssertions, *, marker: str = "attention", phase: str | None = None
    ) -> None:
        """In each phase, no layer has more generated kernels than the fullest one of `other`."""
        __tracebackhide__ = True
        if not isinstance(other, PlanAssertions):
            raise UsageError(f"expected another Plan to compare with, not {other!r:.60}")
        for rank, its_phase, ours in self._fullest_layers(marker, phase):
            theirs = max((x for _, _, x in other._fullest_layers(marker, its_phase)), key=len)
            if len(ours) > len(theirs):
                message = f"a layer of the {its_phase} graph has {count(len(ours), 'kernel')}, "
                message += f"against {len(theirs)} in the other plan, which lacks"
                self._fail(rank, message, _surplus(ours, theirs), _splits(rank, ours, theirs))

    def assert_collectives_overlapped(
        self, *, phase: str | None = None, group: Sequence[int] | None = None
    ) -> None:
        """Every collective next to a matmul is fused with it, and at least one is next to one.

        With `group`, only the collectives among those ranks count.
        """
        __tracebackhide__ = True
        if getattr(self, "is_imported", False):
            raise UsageError("a plan read from output code does not tell which op feeds which")
        members = None if group is None else sorted(group)
        ranks = [x for x in self._graphs(phase) if members is None or x[0].rank in members]
        if not ranks:
            raise UsageError(f"no rank of the group {members} was captured: pass all_ranks=True")
        for rank, graphs in ranks:
            pairs = [
                (collective, matmul)
                for graph in graphs
                for collective, matmul in rules.collectives_at_matmuls(graph)
                if members is None or sorted(collective.group or members) == members
            ]
            if not pairs:
                self._fail(rank, "no collective is next to a matmul")
            if exposed := {id(x): (x, matmul) for x, matmul in pairs if x is not matmul}:
                message = f"{count(len(exposed), 'collective')} next to a matmul, not overlapped"
                self._fail(rank, message, [x for pair in exposed.values() for x in pair])

    def assert_overlaps(self, collective: str, op: str = "", *, phase: str | None = None) -> None:
        """A matmul, or else `op`, runs between the start and the wait of every such collective."""
        __tracebackhide__ = True
        for rank, graphs in self._graphs(phase):
            if not rank.has_details:
                raise UsageError("this plan does not tell where its collectives are waited for")
            found = [
                (launch, [launch, *graph.overlapped(at)])
                for graph in graphs
                for at, launch in enumerate(graph.launches)
                if launch.kind == "collective" and rules.has_word(launch, collective)
            ]
            if not found:
                self._fail(rank, f"no graph has the collective {collective!r}")
            exposed = [
                launch
                for launch, beside in found
                if not any(rules.has_word(x, op) if op else x.is_matmul for x in beside)
            ]
            if exposed:
                self._fail(rank, f"no {op or 'matmul'} runs before the wait for", exposed)

    def assert_no_eager(self) -> None:
        """Nothing runs in eager within a compiled function, or between a step's graphs."""
        __tracebackhide__ = True
        for rank in self.ranks:
            if rank.eager is None:
                raise UsageError("this plan does not tell what ran in eager")
            if found := rank.eager_between_graphs:
                self._fail(rank, "this runs in eager:", [], [f"  {x}" for x in explained(found)])

    def assert_allocations(
        self, expected: int | None = None, *, at_most: int | None = None, phase: str | None = None
    ) -> None:
        """The generated code allocates exactly `expected` buffers, or `at_most` that many."""
        __tracebackhide__ = True
        if (expected is None) == (at_most is None):
            raise UsageError("assert_allocations takes either a number or at_most=")
        for rank, graphs in self._graphs(phase):
            found = sum(graph.allocations for graph in graphs)
            if expected is not None and found != expected:
                self._fail(rank, f"expected {count(expected, 'allocation')}, found {found}")
            if at_most is not None and found > at_most:
                self._fail(rank, f"expected at most {count(at_most, 'allocation')}, found {found}")

    def assert_peak_within(self, factor: float) -> None:
        """The compiled calls hold at most `factor` times the memory that eager's do."""
        __tracebackhide__ = True
        for rank in self.ranks:
            compiled, eager = rank.compiled_peak_bytes, rank.eager_peak_bytes
            if compiled is None or eager is None:
                self._fail(rank, "peak memory was not measured: run with measure_memory=True")
            if compiled > factor * eager:
                limit = f"over {factor:g} times eager's {eager:,}"
                alive = alive_at_peak(max(rank.graphs, key=lambda graph: graph.peak_bytes))
                self._fail(rank, f"the peak is {compiled:,} bytes, {limit}", [], alive)

    def assert_fits(self) -> None:
        """The step's memory fits the GPU."""
        __tracebackhide__ = True
        for rank in self.ranks:
            if rank.step is None or (memory := rank.step.memory) is None:
                raise UsageError(
                    "this plan does not tell its step's memory: capture it for a GPU, such as h100"
                )
            if not memory.fits:
                message = f"the step does not fit: it needs {peak_text(memory)}"
                self._fail(rank, message, [], held_at_peak(memory))

    def assert_step_within(
        self, other: PlanAssertions, factor: float, *, peak: float | None = None
    ) -> None:
        """The whole step takes at most `factor` times the time of `other`, and as much memory.

        `peak` is a factor of its own for the memory.
        """
        __tracebackhide__ = True
        _check_limit(other, factor)
        _check_limit(other, peak := factor if peak is None else peak)
        ours, theirs = self.step, other.step
        if ours.microseconds is None or theirs.microseconds is None:
            raise UsageError("only a step that was captured for a GPU, such as h100, has a time")
        for rank in (x for x in self.ranks if x.step and x.step.is_partial):
            self._fail(
                rank, f"the step's time is not known: it lacks {rank.step and rank.step.unseen[0]}"
            )
        if ours.microseconds > factor * theirs.microseconds:
            message = f"the step takes an estimated {duration(ours.microseconds)}, "
            message += f"over {factor:g} times the other plan's {duration(theirs.microseconds)}"
            found = judge(other.ranks, self.ranks, (other.pricer, self.pricer)).changes
            self._fail(self.ranks[0], message, [], [x.heading for x in found[:_LISTED]])
        if ours.fits is False and theirs.fits:
            self.assert_fits()
        if ours.peak_bytes and theirs.peak_bytes and ours.peak_bytes > peak * theirs.peak_bytes:
            message = f"the step's peak is {megabytes(ours.peak_bytes)}, "
            message += f"over {peak:g} times the other plan's {megabytes(theirs.peak_bytes)}"
            memory = fullest_memory(x.step for x in self.ranks if x.step)
            self._fail(self.ranks[0], message, [], held_at_peak(memory) if memory else [])

    def assert_time_within(self, other: PlanAssertions, factor: float) -> None:
        """This plan's generated kernels take at most `factor` times as long as those of `other`.

        The times are estimates. A call that `other` lacks fails, since work may have moved there.
        """
        __tracebackhide__ = True
        _check_limit(other, factor)
        others = {rank.rank: rank for rank in other.ranks}
        for rank in self.ranks:
            theirs = others.get(rank.rank, other.ranks[0])
            ours, limit = rank.microseconds(), theirs.microseconds()
            if ours is None or limit is None or not (rank.has_details and theirs.has_details):
                raise UsageError("only a plan that was captured for a GPU has estimated times")
            if ours > factor * limit:
                lines = Counter(map(launch_line, rank.launches()))
                lines -= Counter(map(launch_line, theirs.launches()))
                message = f"its kernels take an estimated {ours:.1f} microseconds a step, "
                message += f"over {factor:g} times the other plan's {limit:.1f}"
                self._fail(rank, message, [x for x in rank.launches() if launch_line(x) in lines])
            if unknown := _calls(rank) - _calls(theirs):
                message = "it has calls that the other plan lacks, whose time is not counted here:"
                self._fail(
                    rank, message, [], [f"  {n}x {x}" for x, n in unknown.most_common(_LISTED)]
                )

    def assert_code(self, checks: Any, *, phase: str | None = None) -> None:
        """Match FileCheck directives against the output code."""
        __tracebackhide__ = True
        for rank, graphs in self._graphs(phase):
            if problem := filecheck.mismatch(checks, "\n".join(graph.code for graph in graphs)):
                self._fail(rank, f"in the output code: {problem}")

    def assert_ranks_agree(self) -> None:
        __tracebackhide__ = True
        (usual, most), *others = sorted(rank_groups(self.ranks).items(), key=lambda x: -len(x[1]))
        if not others:
            return
        lines = ["the ranks' plans differ (if that is intended, pass ranks_may_differ=True)"]
        for text, ranks in others:
            lines += [f"{name_ranks(ranks)} (+) against {name_ranks(most)} (-):"]
            lines += [short_diff(usual, text)]
        odd = next(rank for rank in self.ranks if rank.rank == others[0][1][0])
        raise AssertionError("\n".join([*lines, self.code_note(odd)]))

    def launch(self, *ops: str) -> Launch:
        """The one launch on the first rank that computes all of `ops`."""
        __tracebackhide__ = True
        rank = self.ranks[0]
        found = [
            launch
            for graph in rank.graphs
            for launch in graph.launches
            if all(any(answers_to(graph.dataflow[i], op) for i in launch.computes) for op in ops)
        ]
        if len(found) != 1:
            message = f"expected one launch with {', '.join(ops)}, found {len(found)}"
            self._fail(rank, message, found or list(rank.launches()))
        return found[0]

    def code_note(self, rank: RankPlan | None = None) -> str:
        """Write a rank's output code to disk, and say where it is."""
        rank = rank or self.ranks[0]
        self.code_folder = self.code_folder or Path(tempfile.mkdtemp(prefix="fusecheck-code-"))
        path = self.code_folder / f"rank{rank.rank}_output_code.py"
        write_atomically(path, "\n".join(graph.code for graph in rank.graphs))
        return f"output code: {path}"

    def _graphs(self, phase: str | None) -> Iterator[tuple[RankPlan, list[Graph]]]:
        __tracebackhide__ = True
        if phase not in (None, *PHASES):
            raise UsageError(f"no phase {phase!r}{suggest(str(phase), PHASES)}")
        for rank in self.ranks:
            graphs = [graph for graph in rank.graphs if phase in (None, graph.phase)]
            if not graphs:
                self._fail(rank, f"no {f'{phase} ' * bool(phase)}graph was compiled")
            yield rank, graphs

    def _fullest_layers(
        self, marker: str, phase: str | None
    ) -> Iterator[tuple[RankPlan, str, list[Launch]]]:
        """For each rank and phase, the kernels of the layer that has the most."""
        __tracebackhide__ = True
        for rank, graphs in self._graphs(phase):
            if rank.graph_breaks:
                self._fail(rank, f"a graph break may cut a layer in two: {rank.graph_breaks[0]}")
            phases: dict[str, list[list[Launch]]] = {}
            for graph in graphs:
                for layer in rules.layers(graph, marker):
                    phases.setdefault(graph.phase, []).append([x for x in layer if x.is_kernel])
            if not phases:
                ops = {op for launch in rank.launches() for op in launch.ops}
                advice = "with marker=, name an op that each layer has once"
                self._fail(rank, f"no launch has {marker!r}{suggest(marker, ops)}; {advice}")
            yield from ((rank, name, max(found, key=len)) for name, found in phases.items())

    def _feeds(
        self, producer: str, consumer: str, phase: str | None
    ) -> Iterator[tuple[RankPlan, Graph, Feed]]:
        __tracebackhide__ = True
        for rank, graphs in self._graphs(phase):
            found = [(rank, g, feed) for g in graphs for feed in feeds(g, producer, consumer)]
            if not found:
                self._fail(rank, _why_no_feed(rank, graphs, producer, consumer))
            yield from found

    def _fail(
        self,
        rank: RankPlan,
        message: str,
        launches: list[Launch] | None = None,
        reasons: Sequence[str] = (),
    ) -> NoReturn:
        __tracebackhide__ = True
        launches = launches or []
        where = f"on rank {rank.rank}, " if rank is not self.ranks[0] else ""
        lines = [where + message, *map(launch_line, launches[:_LISTED])]
        if len(launches) > _LISTED:
            lines.append(f"  and {len(launches) - _LISTED} more")
        raise AssertionError("\n".join([*lines, *reasons, self.code_note(rank)]))


def _collectives(rank: RankPlan, graphs: list[Graph], with_eager: bool) -> list[Launch]:
    """The rank's collectives in order. An eager one stands after the graph that ran before it."""
    placed = [(at, x) for at, graph in enumerate(graphs) for x in graph.launches]
    for work in rank.eager or () if with_eager else ():
        if work.place == "inside":
            launch = Launch(work.kind, [work.op], work.bytes // max(1, work.times), "in eager")
            placed += [(work.after, launch)] * work.times
    return [x for _, x in sorted(placed, key=lambda pair: pair[0]) if x.kind == "collective"]


def _reasons(graph: Graph, feed: Feed) -> list[str]:
    """The miss between the two launches, or else the last one on the way to the consumer."""
    first, last = feed.producer_launch, feed.consumer_launch
    pairs = [m for m in graph.missed if not m.shared and m.launches[1] == last]
    misses = sorted((m for m in pairs if m.launches[0] >= first), key=lambda m: m.launches[0])
    return [
        line
        for miss in misses[:1]
        for line in (f"because ({miss.category}): {miss.reason}", *(f"  {s}" for s in miss.sources))
    ]


def _surplus(ours: list[Launch], theirs: list[Launch]) -> list[Launch]:
    """The launches of `ours` that have no counterpart in `theirs` with the same ops."""
    unmatched = Counter(tuple(x.ops) for x in ours) - Counter(tuple(x.ops) for x in theirs)
    return [launch for launch in ours if tuple(launch.ops) in unmatched]


def _splits(rank: RankPlan, ours: list[Launch], theirs: list[Launch]) -> list[str]:
    """The missed fusions that explain why the surplus kernels are apart."""
    surplus = set(map(id, _surplus(ours, theirs)))
    reasons = (
        f"because ({miss.category}): {miss.reason}"
        for graph in rank.graphs
        for miss in graph.missed
        if miss.fixable and all(id(graph.launches[at]) in surplus for at in miss.launches)
    )
    return list(dict.fromkeys(reasons))[:3]


def _why_no_feed(rank: RankPlan, graphs: list[Graph], producer: str, consumer: str) -> str:
    ops = [op for graph in graphs for op in graph.dataflow]
    for name in (producer, consumer):
        if not any(answers_to(op, name) for op in ops):
            return f"no launch computes {name!r}{suggest(name, {op.names[0] for op in ops})}"
    breaks = "".join(f"\n  graph break: {reason}" for reason in rank.graph_breaks)
    return f"no {producer} feeds a {consumer} within one graph{breaks}"


def _check_limit(other: object, factor: object) -> None:
    if not isinstance(other, PlanAssertions):
        raise UsageError(f"expected another Plan to compare with, not {other!r:.60}")
    if not isinstance(factor, int | float) or not factor > 0:
        raise UsageError(f"the factor must be a number above 0, such as 1.02, not {factor!r}")


def _calls(rank: RankPlan) -> Counter[str]:
    """Count all that a step runs apart from its generated kernels."""
    found: Counter[str] = Counter()
    for graph in rank.graphs:
        for launch in graph.launches:
            if launch.microseconds is None:
                found[f"{launch} in {' '.join(launch.dtypes or ())}"] += graph.times
    for work in rank.eager_between_graphs:
        found[f"{work.op} in eager"] += work.times
    return +found
