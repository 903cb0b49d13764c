"""One reason for one pair of launches. The checks run in the order of `categories.CATEGORIES`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
from torch._inductor import config, ir
from torch._inductor.dependencies import MemoryDep
from torch._inductor.virtualized import V

from ...plan import Graph
from ...plan.categories import CATEGORIES
from ..sizes import Sizes
from . import async_tp
from .dependencies import Dependencies, Use
from .patterns import Pattern, pattern_of
from .refusals import RefusalLog

Uses = Sequence[tuple[Use, Use]]
_ORDER = list(CATEGORIES)
_UNAVOIDABLE = ("collective", "extern", "device", "gather", "scatter", "mutation")
# A phrase of Inductor's, what it means, and the option that sets the limit.
_LIMITS = (
    ("exceeds max fusion", "together they have too many nodes", "max_fusion_size"),
    ("memory_threshold", "they share too few bytes", "score_fusion_memory_threshold"),
    ("too_many_reads", "together they use too many buffers", "max_fusion_unique_io_buffers"),
    ("too far away", "they are over 64 nodes apart, so fusing might raise peak memory", None),
    ("increase peak memory", "fusing would cost over 32 times the memory that it saves", None),
    ("register spilling", "the kernel spills registers when timed", "benchmark_fusion"),
    ("explicit disabled", "fusion is turned off for this buffer", None),
    ("grouped node", "a pass has grouped one of them with other nodes", None),
)


@dataclass(frozen=True)
class Verdict:
    category: str
    reason: str
    uses: tuple[Use, Use]
    fixable: bool


class Classifier:
    def __init__(
        self, graph: Graph, dependencies: Dependencies, sizes: Sizes, refusals: RefusalLog
    ) -> None:
        self._graph, self._dependencies, self._sizes, self._refusals = (
            graph,
            dependencies,
            sizes,
            refusals,
        )

    def verdict(self, uses: Uses, as_consumer: Verdict | None = None) -> Verdict:
        """Explain why two launches are apart. `uses` pair their accesses to the same buffers.

        `as_consumer` is the verdict on two readers of which one also consumes the other's result.
        """
        if found := self._structure(uses[0]):
            return found
        mismatches = [self._mismatch(*pair) for pair in uses]
        # A consumer must match all that it reads from its producer. Readers need one match.
        blocked = any(mismatches) if uses[0][0].writes else all(mismatches)
        if blocked:
            return min(filter(None, mismatches), key=lambda found: _ORDER.index(found.category))
        return as_consumer or self._refusal(uses[mismatches.index(None)])

    def pattern(self, use: Use) -> Pattern | None:
        dep, sizes = use.dep, self._sizes
        if not isinstance(dep, MemoryDep) or dep.is_indirect():
            return None
        lengths = tuple(map(sizes.number, dep.size))
        return pattern_of(sizes.at_example(dep.index), tuple(dep.var_names), lengths)

    def _name(self, launch: int) -> str:
        found = self._graph.launches[launch]
        if not found.is_kernel:
            return found.ops[0]
        return f"the {found.kind} kernel ({', '.join(found.ops)})"

    def _structure(self, uses: tuple[Use, Use]) -> Verdict | None:
        first, last = (use.launch for use in uses)
        launches = self._graph.launches
        creators = [self._dependencies.steps[use.launch].creators.get(use.node) for use in uses]
        if launches[first].kind == "collective" and (reason := async_tp.obstacle(*creators)):
            return _verdict("async_tp", reason, uses)
        if launches[last].kind == "collective" and (reason := async_tp.before_scatter(creators[1])):
            return _verdict("async_tp", reason, uses)
        for kind, what in (
            ("collective", "a collective"),
            ("extern", "a call, not generated code"),
        ):
            for launch in (first, last):
                if launches[launch].kind == kind:
                    return _verdict(kind, f"{self._name(launch)} is {what}", uses)
        here, there = (use.node.get_device() for use in uses)
        if here != there:
            reason = f"one runs on {here.type} and the other on {there.type}"
            return _verdict("device", reason, uses)
        if (middle := self._dependencies.between(first, last)) is not None:
            reason = f"{self._name(middle)} has to run between them"
            return Verdict("in_between", reason, uses, not self._dependencies.is_call(middle))
        same_op = creators[0] is not None and creators[0] is creators[1]
        if same_op and uses[0].writes and all(use.node.is_reduction() for use in uses):
            reason = f"a long reduction is split into {self._rows(uses[1])[1]} parts to fill the "
            reason += "GPU, and a second kernel joins them (split_reductions=True)"
            return _verdict("split_reduction", reason, uses)
        return None

    def _mismatch(self, first: Use, second: Use) -> Verdict | None:
        uses = first, second
        if isinstance(V.graph.try_get_buffer(second.dep.name), ir.RandomSeeds):
            reason = "each random op reads its own seed, so they share no data"
            return _verdict("rand_seed", reason, uses)
        if any(
            isinstance(use.dep, MemoryDep) and use.dep.is_indirect() and not use.writes
            for use in uses
        ):
            reason = "the elements to read come from data, so any may be needed"
            return _verdict("gather", reason, uses)
        if any(_scatters(use) for use in uses):
            reason = "the elements to write come from data, so any may change"
            return _verdict("scatter", reason, uses)
        is_template = [self._graph.launches[use.launch].kind == "template" for use in uses]
        if not any(is_template) and not all(isinstance(use.dep, MemoryDep) for use in uses):
            if _overwrites(second):
                return self._mutation(uses) if not _reads_elements(second) else None
            reason = "it searches the whole buffer, so any element may be needed"
            return _verdict("gather", reason, uses)
        if any(is_template):
            said = self._refusals.between(first.node, second.node)
            reason = f"{self._name(uses[is_template.index(True)].launch)} is a template"
            return _verdict("template", reason + (f": {said}" if said else ""), uses)
        found = self._compare(uses)
        if found and (first.launch, second.launch) in self._dependencies.ordered:
            return self._mutation(uses)
        return found

    def _mutation(self, uses: tuple[Use, Use]) -> Verdict:
        reason = "the second overwrites memory that the first uses at other positions"
        return _verdict("mutation", reason, uses)

    def _compare(self, uses: tuple[Use, Use]) -> Verdict | None:
        a, b = map(self.pattern, uses)
        counts = [
            p.elements if p else self._sizes.number(u.dep.get_numel())
            for p, u in zip((a, b), uses, strict=True)
        ]
        computes = {op for use in uses for op in self._graph.launches[use.launch].ops}
        if a is None or b is None:
            if uses[0].dep.index == uses[1].dep.index and uses[0].dep.size == uses[1].dep.size:
                return self._loops_mismatch(uses)
            if counts[0] == counts[1] and any("Mod" in str(use.dep.index) for use in uses):
                return _verdict("roll", "one side's index wraps around", uses)
        elif a.offset == b.offset and a.by_rows == b.by_rows and (a == b or self._reduces(uses)):
            return self._loops_mismatch(uses)
        elif any(stride < 0 for _, stride in set(a.loops) ^ set(b.loops)):
            return _verdict("flip", "they walk the buffer in opposite directions", uses)
        elif counts[0] == counts[1] and a.steps != b.steps and "repeat" in computes:
            times = max(a.steps, b.steps) // min(a.steps, b.steps)
            return _verdict("repeat", f"one side tiles the buffer {times} times", uses)
        if counts[0] != counts[1]:
            reason = f"one touches {counts[0]:,} elements and the other {counts[1]:,}"
            return _verdict("different_numel", reason, uses)
        if a is None or b is None:
            return _verdict("unknown", "the two index formulas differ irregularly", uses)
        if a.steps != b.steps and (
            a.by_rows != a.moving or b.by_rows != b.moving or a.moving == b.moving
        ):
            return self._broadcast(uses, a.elements, a.steps, b.steps)
        if a.offset != b.offset:
            reason = f"one starts at element {a.offset:,} and the other at {b.offset:,}"
            return _verdict("offset", reason, uses)
        if a.footprint == b.footprint:
            inner = [p.loops[0][1] if p.loops else 0 for p in (a, b)]
            detail = (
                f": innermost stride {inner[0]} against {inner[1]}" if inner[0] != inner[1] else ""
            )
            reason = f"they visit the same elements in different orders{detail}"
            return _verdict("loop_order", reason, uses)
        strides = (", ".join(str(stride) for _, stride in reversed(p.moving)) for p in (a, b))
        return _verdict(
            "strides", "one has the strides ({}) and the other ({})".format(*strides), uses
        )

    def _broadcast(self, uses: tuple[Use, Use], elements: int, *steps: int) -> Verdict:
        reason = "the same {:,} elements serve {:,} loop steps in one and {:,} in the other"
        return _verdict("broadcast", reason.format(elements, *steps), uses)

    def _reduces(self, uses: tuple[Use, Use]) -> bool:
        return any(self._rows(use)[1] != 1 for use in uses)

    def _group(self, use: Use) -> list[Any]:
        """The rows and the reduced length of the kernel that holds `use`."""
        step = self._dependencies.steps[use.launch]
        node = step.fused if step.kind == "reduction" and not step.fused.is_foreach() else use.node
        return [sympy.prod(x) if isinstance(x, Sequence) else x for x in node.group[1][:2]]

    def _rows(self, use: Use) -> tuple[int, int]:
        rows, length = map(self._sizes.number, self._group(use))
        return rows, length

    def _loops_mismatch(self, uses: tuple[Use, Use]) -> Verdict | None:
        """Compare the two kernels' loops, once their accesses are known to agree."""
        one, other = map(self._rows, uses)
        if one == other:
            return None
        if one[1] != 1 and other[1] != 1:
            reason = "one reduces {:,} rows of {:,} and the other {:,} rows of {:,}"
            return _verdict("reduction_shape", reason.format(*one, *other), uses)
        (flat, _), reduction = sorted((one, other), key=lambda rows: rows[1])
        if flat in (reduction[0], math.prod(reduction)):
            return None
        elements = self._sizes.number(uses[0].dep.get_numel())
        return self._broadcast(uses, elements, math.prod(one), math.prod(other))

    def _refusal(self, uses: tuple[Use, Use]) -> Verdict:
        """Explain by Inductor's own words a pair that could fuse at the example sizes."""
        asked = self._refusals.between(uses[0].node, uses[1].node)
        said = asked or ""
        no_match = "no shared data" in said or "deps did not match" in said
        if "intermediate nodes" in said or "cycle" in said:
            reason = "a subgraph, or a launch that another fusion put there, runs between them"
            return Verdict("in_between", reason, uses, False)
        ordered = (uses[0].launch, uses[1].launch) in self._dependencies.ordered
        if no_match and (ordered or "overwrites" in said):
            return self._mutation(uses)
        if (no_match or "numel" in said) and (doubt := self._unprovable(uses, no_match)):
            return _verdict("symbolic_size", doubt, uses)
        if no_match or "numel/rnumel incompatibility" in said:
            reason = "they visit the same elements in the same order, but a reshape spells the "
            return _verdict(
                "reshape", reason + "index differently and Inductor compares formulas", uses
            )
        kinds = {self._graph.launches[use.launch].kind for use in uses}
        if "mix_order" in kinds:
            reason = (
                "a mix-order kernel takes in no producer, and only consumers of its row results"
            )
            return _verdict("mix_order", reason, uses)
        if "nested reduction" in said or "staged reduction" in said:
            reason = "Inductor's nested reduction takes only a consumer that loops over its groups"
            return _verdict("reshape", f"{reason}: {said}", uses)
        if "foreach" in said:
            return _verdict("foreach", f"a foreach kernel takes no such partner: {said}", uses)
        if "tiling" in said:
            return _verdict("tiling", f"they want different tilings: {said}", uses)
        for phrase, meaning, option in _LIMITS:
            if phrase in said:
                value = f" ({option}={getattr(config, option)})" if option else ""
                return _verdict("limit", meaning + value, uses)
        if asked is None:
            window = getattr(config, "max_fusion_buffer_group_pairwise_attempts", 64)
            reason = "the scheduler never considered the pair: one was formed in its last round, "
            reason = f"{reason}or over {window} users of the buffer lie between"
            return _verdict("limit", reason, uses)
        return _verdict("unknown", f"Inductor says: {said or 'nothing about this pair'}", uses)

    def _unprovable(self, uses: tuple[Use, Use], no_match: bool) -> str | None:
        sizes, words = self._sizes, self._sizes.in_users_words
        groups = sorted(map(self._group, uses), key=lambda group: group[1] == 1)
        one, other = (sizes.simple(sympy.prod(group)) for group in groups)
        if one.free_symbols != other.free_symbols:
            return f"Inductor cannot prove that {words(one)} equals {words(other)}"
        if no_match and sizes.is_unbacked(one):
            rows = words(groups[0][0])
            return f"{rows} is unknown while compiling, so their shared data counts as 0 bytes"
        if no_match or not one.free_symbols:
            return None
        rows, length = map(words, groups[0])
        return f"Inductor cannot prove that {words(other)} elements make {rows} rows of {length}"


def _verdict(category: str, reason: str, uses: tuple[Use, Use]) -> Verdict:
    return Verdict(category, reason, uses, category not in _UNAVOIDABLE)


def _scatters(use: Use) -> bool:
    """Whether the node of `use` writes its buffer at indices that come from data."""
    indirect = any(
        isinstance(dep, MemoryDep) and dep.is_indirect() for dep in use.node.read_writes.writes
    )
    return indirect and (use.writes or _overwrites(use))


def _overwrites(use: Use) -> bool:
    real = use.node.scheduler.mutation_real_name
    targets = (name for output in use.node.get_outputs() for name in output.get_mutations())
    return real.get(use.dep.name, use.dep.name) in {real.get(name, name) for name in targets}


def _reads_elements(use: Use) -> bool:
    return any(
        isinstance(dep, MemoryDep) and dep.name == use.dep.name
        for dep in use.node.read_writes.reads
    )
