"""The work of the kernel that Inductor generates for a group of nodes."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import sympy
import torch
from torch._inductor.loop_body import LoopBody
from torch._inductor.virtualized import V
from torch.fx import Node

from ...costs.device import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES
from ...costs.work import Work
from ..blocks.program import THIN_ROW
from ..compat.protocols import Snode
from .indices import as_function, divisions_in

Number = Callable[[Any], int]
_LONGEST_PERSISTENT = {"rows": 1024, "columns": 64}
SHORT_ROW = 128
"""In a row up to this length, a vector of weights has no more elements than there are threads."""
_SAMPLES = (0.31830988, 0.70710678)
"""Two accesses count as one if their indices agree at these fractions of their loops."""


@dataclass
class _Access:
    buffer: str
    is_store: bool
    touched: int
    strides: list[tuple[int, int]]
    """For each loop, slowest first: its length and its stride."""
    is_indirect: bool
    is_atomic: bool
    later_pass: int
    elements: int
    """The points of its node's loops."""


@dataclass(frozen=True)
class _Value:
    key: Hashable
    varies_in_row: bool
    later_pass: int = 0
    has_weights: bool = False
    """Whether it comes from a load that is the same for all rows."""


def work_of(nodes: Sequence[Snode], stored: Collection[str], number: Number) -> Work:
    """The work of one kernel for the unfused `nodes`, whose `stored` results reach memory."""
    return _Counter(nodes, stored, number).work


def as_mix_order(work: Work, rows: int) -> None:
    """Adjust `work` for stock's mix-order kernel, which holds each row in registers."""
    work.kind, work.reread, work.rows = "mix_order", 0, rows


class _Counter:
    def __init__(self, nodes: Sequence[Snode], stored: Collection[str], number: Number) -> None:
        self._stored, self._number = stored, number
        reduction = next((node for node in nodes if node.is_reduction()), None)
        self._row = math.prod(map(number, reduction._body.sizes[1])) if reduction else 1
        self._results: dict[str, _Value] = {}
        self._accesses: dict[Hashable, _Access] = {}
        self._stores: dict[str, _Access] = {}
        self._keys: dict[Hashable, int] = {}
        self._counted: set[Hashable] = set()
        self.work = Work("rows" if reduction else "pointwise")
        for node in nodes:
            self._add_node(node._body)
        self.work.rows = self.work.elements / max(self._row, 1)
        self._count_accesses(self._accesses.values())

    def _add_node(self, body: LoopBody) -> None:
        self._body = body
        self._lengths = {loop: max(1, self._number(x)) for loop, x in body.var_ranges.items()}
        self._elements = math.prod(self._lengths.values())
        self.work.elements = max(self.work.elements, self._elements)
        self._indirect: dict[Node, _Value] = {}
        self._add_block(body.root_block.graph)

    def _add_block(self, graph: torch.fx.Graph) -> _Value | None:
        values: dict[Node, _Value] = {}
        for node in graph.nodes:
            inputs = [values[x] for x in node.all_input_nodes if x in values]
            target = node.target if isinstance(node.target, str) else "getitem"
            if node.op == "output":
                return inputs[0] if inputs else None
            if node.op == "placeholder" or target == "get_index":
                continue
            if target.startswith("masked_subblock"):
                inputs += filter(None, [self._add_block(self._body.subblocks[target].graph)])
                values[node] = self._op("where", inputs, ())
            elif target.startswith("set_indirect"):
                self._indirect[target.removeprefix("set_")] = self._op("indirect", inputs, ())
            elif target in ("load", "store", "store_reduction", "index_expr", "value_expr"):
                values[node] = self._indexed(node, target, inputs)
            else:
                plain = (x for x in node.args[1:] if not isinstance(x, torch.fx.Node | tuple))
                values[node] = self._op(
                    target.rstrip("0123456789") if node.op == "call_module" else target,
                    inputs,
                    tuple(map(repr, plain)),
                )
        return None

    def _op(self, op: str, inputs: Sequence[_Value], constants: tuple[str, ...]) -> _Value:
        later = max((x.later_pass for x in inputs), default=0)
        varies = any(x.varies_in_row for x in inputs)
        has_weights = any(x.has_weights for x in inputs)
        # Nodes repeat each other's work, which the kernel does once.
        what = op, *(x.key for x in inputs), *constants
        is_new, key = what not in self._keys, self._keys.setdefault(what, len(self._keys))
        if is_new and inputs:
            name = op
            if op == "reduction":
                name = "welford" if "welford" in str(constants) else "reduction"
                name = "online_softmax" if "softmax" in str(constants) else name
            elif op == "to_dtype" and "float64" in constants[0]:
                name = "to_float64"
            self.work.count(name, self._times(varies or op == "reduction"))
            if op == "reduction" and has_weights and self._row <= SHORT_ROW:
                self.work.count("across_warps", self._elements)
            if op in ("scan", "sort"):
                self.work.kind = "scan"
        if op == "reduction":
            return _Value(key, False, later + 1)
        return _Value(key, varies, later, has_weights)

    def _times(self, varies_in_row: bool) -> float:
        is_per_row = self._row > 1 and self._elements >= self.work.elements and not varies_in_row
        return self._elements / self._row if is_per_row else self._elements

    def _indexed(self, node: Node, target: str, inputs: Sequence[_Value]) -> _Value:
        asked = next(x for x in node.all_input_nodes if x.target == "get_index")
        index = sympy.sympify(self._body.indexing_exprs[asked.args[0]])
        lookups = [self._indirect[x.name] for x in index.free_symbols if x.name in self._indirect]
        unknown = (
            x for x in index.free_symbols - self._lengths.keys() if x.name not in self._indirect
        )
        sizes, at = {symbol: self._number(symbol) for symbol in unknown}, as_function(index)
        strides = [
            (length, int(at(sizes | {loop: 1}) - at(sizes)) if loop in index.free_symbols else 0)
            for loop, length in self._lengths.items()
            if length > 1
        ]
        place = (*(at(sizes | self._point(x)) for x in _SAMPLES), frozenset(x.key for x in lookups))
        varies = self._row == 1 or any(x.varies_in_row for x in lookups)
        varies |= any(stride for _, stride in _innermost(strides, self._row))
        self._count_divisions(index, strides, varies)
        if target.endswith("expr"):
            return self._op("index", [_Value(place, varies)], ())
        name, is_store = node.args[1], target != "load"
        if is_store:
            self._results[name] = inputs[-1] if inputs else _Value(name, varies)
        elif name in self._results and not self._is_spilled(name):
            return self._results[name]
        used = (n for loop, n in self._lengths.items() if loop in index.free_symbols)
        times, later = int(self._times(varies)), self._pass_of_node()
        touched = times if lookups else math.prod(used)
        is_atomic = "atomic_add" in (*node.args[4:], node.kwargs.get("mode"))
        access = _Access(name, is_store, touched, strides, bool(lookups), is_atomic, later, times)
        if is_store:
            self._stores[name] = access
        elif name in self._stores and name not in self._stored:
            self._accesses[name] = self._stores[name]
        if not is_store or name in self._stored:
            self._accesses.setdefault((name, place, is_store, later * (not is_store)), access)
        is_weights = self._row > 1 and varies and touched == self._row < self._elements
        return _Value((name, place), varies, has_weights=is_weights)

    def _is_spilled(self, name: str) -> bool:
        """Whether a looped kernel hands this result to a later pass through memory."""
        is_looped = self._row > _LONGEST_PERSISTENT["rows"] and self._results[name].varies_in_row
        return is_looped and self._stores[name].later_pass < self._pass_of_node()

    def _pass_of_node(self) -> int:
        read = (
            entry.buffer_name
            for kind, entries in self._body.memory_usage.items()
            if kind.name == "LOAD"
            for entry in entries
        )
        return max((self._results[x].later_pass for x in read if x in self._results), default=0)

    def _point(self, share: float) -> dict[sympy.Symbol, int]:
        flat, point = int(share * self._elements), {}
        for loop, length in reversed(self._lengths.items()):
            flat, point[loop] = divmod(flat, length)
        return point

    def _count_divisions(
        self, index: sympy.Expr, strides: list[tuple[int, int]], varies: bool
    ) -> None:
        """Count the divisions in `index`, and those that split the flat loop where strides jump."""
        found: list[tuple[str, Any]] = []
        for division in divisions_in(index):
            is_static = all(part.is_Integer for part in division.args[1:])
            found.append(("index_div" if is_static else "dynamic_div", division))
        inner = 1
        for (_, outer_stride), (length, stride) in reversed([*pairwise(strides)]):
            inner *= length
            if outer_stride != length * stride and inner != self._row:
                found.append(("index_div", inner))
        for kind, what in found:
            if (kind, what) not in self._counted:
                self._counted.add((kind, what))
                self.work.count(kind, self._times(varies))
        if (terms := len(index.atoms(sympy.Min, sympy.Max))) and index not in self._counted:
            self._counted.add(index)
            self.work.count("minimum", terms * self._times(varies))

    def _count_accesses(self, accesses: Collection[_Access]) -> None:
        work, largest = self.work, max(accesses, key=lambda x: x.touched, default=None)
        if work.kind == "rows" and largest:
            is_along_row = any(stride == 1 for _, stride in _innermost(largest.strides, self._row))
            is_across = any(stride == 1 for _, stride in largest.strides)
            work.kind = "columns" if is_across and not is_along_row else "rows"
        loops = self._row > _LONGEST_PERSISTENT.get(work.kind, math.inf)
        votes: Counter[int] = Counter()
        for access in accesses:
            steps = [abs(stride) for _, stride in reversed(access.strides)]
            votes[steps.index(1) if 1 in steps else 0] += access.touched
        self._fastest = max(votes, key=votes.__getitem__, default=0)
        """How many loops lie within the one along which most accesses are adjacent."""
        moved: Counter[tuple[str, bool, int]] = Counter()
        for access in accesses:
            size = V.graph.get_dtype(access.buffer).itemsize
            strides = [abs(stride) for _, stride in access.strides]
            shortest = min(filter(None, strides), default=SECTOR_BYTES * access.is_indirect or 1)
            later = access.later_pass * (not access.is_store)
            moved[access.buffer, access.is_store, later] += access.touched * max(
                size, min(shortest * size, SECTOR_BYTES)
            )
            self._count_instructions(access, size, shortest)
        first: dict[tuple[str, bool], int] = {}
        for (name, is_store, _), size in moved.items():
            whole = (
                self._number(V.graph.get_numel(_real_name(name))) * V.graph.get_dtype(name).itemsize
            )
            size = min(size, whole)
            again = min(size, first.get((name, is_store), 0))
            first[name, is_store] = first.get((name, is_store), 0) + size - again
            work.reread += again * loops
        work.read = sum(size for (_, is_store), size in first.items() if not is_store)
        work.written = sum(size for (_, is_store), size in first.items() if is_store)

    def _count_instructions(self, access: _Access, size: int, shortest: int) -> None:
        work, strides = self.work, access.strides
        if access.is_atomic:
            work.atomics += access.elements
            places = self._number(V.graph.get_numel(_real_name(access.buffer)))
            work.collisions += access.elements * (16 * places < access.elements)
            is_alone = size == 2 and not any(step == 1 for _, step in strides[-1:])
            work.half_collisions += access.elements * (is_alone and 4 * places < access.elements)
            return
        if work.kind == "columns":  # Threads lie along the rows.
            strides = strides[: len(strides) - len(_innermost(strides, self._row))] or strides
        elif work.kind == "rows":  # Each row begins a vector anew.
            strides = _innermost(strides, self._row) or strides
        elif work.kind == "pointwise" and strides and len(strides) > self._fastest > 0:
            strides = strides[: -self._fastest]
        length, fastest = strides[-1] if strides else (1, 0)
        run = length
        for outer_length, stride in reversed(strides[:-1]):
            if stride != run * fastest:
                break
            run *= outer_length
        is_aligned = all(
            x * size % VECTOR_BYTES == 0
            for x in (run, *(s for _, s in access.strides if abs(s) >= run))
        )
        if fastest == 1 and is_aligned:
            work.vector_bytes += access.elements * size
            loops = work.kind == "rows" and self._row > _LONGEST_PERSISTENT["rows"]
            straddles = any(x * size % LINE_BYTES for _, x in access.strides if x >= run)
            work.straddling += access.elements * size * (access.is_store and loops and straddles)
        elif fastest == 0 and not (access.is_indirect and shortest > 1):
            work.scalars += access.elements / (4 if run % 4 == 0 else 1)
        elif abs(fastest) > 1 and shortest == 1:
            work.transposed += access.elements * size
            is_thin = min(_adjacent_elements(access.strides), run) < THIN_ROW
            work.scalars += access.elements * is_thin
            # A thin transpose makes no tile, and neither does a reduction's block of few rows.
            has_no_tile = is_thin or work.kind == "rows"
            work.partial_stores += access.elements * (access.is_store and has_no_tile)
        else:
            work.scalars += access.elements
            work.scattered += (
                access.elements * (shortest > 1) * min(1, shortest * size / SECTOR_BYTES)
            )


def _adjacent_elements(strides: list[tuple[int, int]]) -> int:
    """The length of the contiguous run along the loop of stride 1 and the loops that extend it."""
    run = 1
    for length, stride in reversed(strides):
        if abs(stride) == run:
            run *= length
        elif run > 1:
            break
    return run


def _innermost(strides: list[tuple[int, int]], elements: int) -> list[tuple[int, int]]:
    """The fastest loops, which together make a row of so many elements."""
    covered, count = 1, 0
    while covered < elements and count < len(strides):
        count += 1
        covered *= strides[-count][0]
    return strides[len(strides) - count :]


def _real_name(name: str) -> str:
    return str(V.graph.scheduler.mutation_real_name.get(name, name))
