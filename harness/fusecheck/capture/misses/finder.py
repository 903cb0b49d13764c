"""One record for each producer and consumer, and one for each buffer that several launches read."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from torch._inductor.dependencies import MemoryDep
from torch._inductor.virtualized import V

from ...plan import Access, Graph, Missed
from ..provenance import source_line
from ..schedule import ScheduledLaunch
from ..sizes import Sizes
from ..traffic import access_bytes
from .dependencies import Dependencies, Use
from .refusals import RefusalLog
from .verdicts import Classifier, Verdict

_NO_TENSOR = "object"
"""Names a value that is no tensor, such as the result of `item()`, and is not read from memory."""


def find_misses(
    graph: Graph,
    steps: Sequence[ScheduledLaunch],
    sizes: Sizes,
    refusals: RefusalLog,
    last_ops: Mapping[Any, int],
) -> list[Missed]:
    """Find a graph's misses. `last_ops` has the dataflow position of each node's stored op."""
    return list(_Finder(graph, steps, sizes, refusals, last_ops).misses())


class _Finder:
    def __init__(
        self,
        graph: Graph,
        steps: Sequence[ScheduledLaunch],
        sizes: Sizes,
        refusals: RefusalLog,
        last_ops: Mapping[Any, int],
    ) -> None:
        self._last_ops = last_ops
        self._graph, self._steps, self._sizes = graph, steps, sizes
        self._dependencies = Dependencies(steps)
        self._classifier = Classifier(graph, self._dependencies, sizes, refusals)
        self._verdicts: dict[tuple[int, int], Verdict] = {}
        self._returned = {g: set(g.get_output_names()) for g in {step.graph for step in steps}}

    def misses(self) -> Iterator[Missed]:
        for pair, uses in self._dependencies.pairs.items():
            with V.set_graph_handler(self._steps[pair[1]].graph):
                verdict = self._verdicts[pair] = self._classifier.verdict(uses)
                yield self._record(verdict, verdict.uses, self._bytes_passed(uses), list(pair))
        for readers in self._dependencies.readers.values():
            if len(readers) > 1:
                with V.set_graph_handler(self._steps[next(iter(readers))].graph):
                    if (miss := self._shared(readers)).buffer != _NO_TENSOR:
                        yield miss

    def _bytes(self, use: Use) -> int:
        return access_bytes(use.dep, use.node, self._sizes) if use.dep is not None else 0

    def _bytes_passed(self, uses: Sequence[tuple[Use, Use]]) -> int:
        """The consumer's reads, and the producer's writes that nothing else needs."""
        saved: Counter[str] = Counter()
        for write, read in uses:
            size = min(self._bytes(read), self._bytes(write) or self._bytes(read))
            readers = self._dependencies.readers[read.node.scheduler, read.dep.name]
            kept = len(readers) > 1 or read.dep.name in self._returned[V.graph]
            name = getattr(write.dep, "name", read.dep.name)
            saved[name] = max(saved[name], size if kept else 2 * size)
        return sum(saved.values())

    def _shared(self, readers: dict[int, list[Use]]) -> Missed:
        """Compares consecutive readers only, to stay linear, and reports the most fusible pair."""
        kernels = [launch for launch in readers if not self._dependencies.is_call(launch)]
        cases = []
        for first, second in pairwise(kernels if len(kernels) > 1 else readers):
            uses = [(one, other) for one in readers[first][:8] for other in readers[second][:8]]
            verdict = self._classifier.verdict(uses, self._verdicts.get((first, second)))
            shown = verdict.uses if verdict.uses in uses else uses[0]
            cases.append((verdict, shown, self._read_twice(*shown)))
        verdict, shown, _ = max(cases, key=lambda case: (case[0].fixable, case[2]))
        alike = (verdict.category, verdict.fixable)
        saved = sum(size for other, _, size in cases if (other.category, other.fixable) == alike)
        return self._record(verdict, shown, saved, list(readers), shared=True)

    def _read_twice(self, first: Use, second: Use) -> int:
        size = min(self._bytes(first), self._bytes(second))
        one, other = self._classifier.pattern(first), self._classifier.pattern(second)
        if one and other and one != other:
            smaller, larger = sorted((one, other), key=lambda pattern: pattern.elements)
            return round(size * smaller.share_within(larger))
        return size

    def _record(
        self,
        verdict: Verdict,
        uses: tuple[Use, Use],
        saved: int,
        launches: list[int],
        shared: bool = False,
    ) -> Missed:
        first, second = uses
        accesses = [self._access(first, second), self._access(second, first)]
        why = verdict.category, verdict.reason
        return Missed(
            *why, saved, verdict.fixable, shared, launches, self._buffer(second), accesses
        )

    def _buffer(self, use: Use) -> str:
        name = use.node.scheduler.mutation_real_name.get(use.dep.name, use.dep.name)
        try:
            buffer = V.graph.get_buffer(name)
            shape = ", ".join(map(self._sizes.in_users_words, buffer.get_size()))
            return f"{str(buffer.get_dtype()).removeprefix('torch.')}[{shape}]"
        except (AttributeError, NotImplementedError, RuntimeError):  # Not a tensor.
            return _NO_TENSOR

    def _access(self, use: Use, other: Use) -> Access:
        index, ranges, words = None, {}, self._sizes.in_users_words
        if isinstance(use.dep, MemoryDep):
            names = {variable: f"i{at}" for at, variable in enumerate(use.dep.var_names)}
            index = words(use.dep.index, names)
            ranges = dict(zip(names.values(), map(words, use.dep.size), strict=False))
        mode = "write" if use.writes else "read"
        op = self._last_ops.get(use.node)
        return Access(use.launch, mode, index, ranges, self._source(use, other), op)

    def _source(self, use: Use, other: Use) -> str | None:
        """For a consumer, the line that first uses the result; else the line that made the node."""
        launches, ops = self._graph.launches, self._graph.dataflow
        if other.writes:
            mine = launches[use.launch].computes
            theirs = set(launches[other.launch].computes).difference(mine)
            for op in mine:
                if ops[op].source and not theirs.isdisjoint(ops[op].inputs):
                    return ops[op].source
        creator = self._steps[use.launch].creators.get(use.node)
        lines = [ops[op].source for op in reversed(launches[use.launch].computes)]
        own = source_line(creator) if creator else None
        # A call may have made the node, as a copy of its argument.
        return own if own and (own in lines or not lines) else next(filter(None, lines), None)
