"""Tracing one of Inductor's nodes into our IR, as a nest of loops around a few values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import sympy
import torch
from torch._inductor.ir import Pointwise, Reduction
from torch._inductor.virtualized import OpsWrapper, V
from torch.utils._sympy.functions import Identity

from ..compat.protocols import Snode
from ..ranges import INT64_MAX, Range
from . import dtypes, ir, splits
from .dtypes import Unsupported
from .ir import Value, Values, lookup_symbol, needed_for, symbol

_MOST_VALUES = 640


@dataclass(eq=False)
class Nest:
    nodes: list[Snode]
    """The scheduler's node, or all levels of a split reduction. The last owns the buffer."""
    sizes: dict[sympy.Symbol, sympy.Expr]
    """The size of each loop."""
    values: list[Value]
    """The values in the order of their computation. The last is the store."""

    @property
    def store(self) -> ir.Store:
        assert isinstance(self.values[-1], ir.Store)
        return self.values[-1]

    @cached_property
    def loads(self) -> list[ir.Load]:
        return [value for value in self.values if isinstance(value, ir.Load)]

    @cached_property
    def reduced(self) -> frozenset[sympy.Symbol]:
        return frozenset(loop for value in self.values for loop in value.reduced)

    @cached_property
    def kept(self) -> list[sympy.Symbol]:
        """The loops over the result's elements."""
        return [loop for loop in self.sizes if loop not in self.reduced]

    @cached_property
    def mutated(self) -> list[str]:
        return list(self.nodes[-1].get_outputs()[0].get_mutations())


def nests_of(nodes: Sequence[Snode]) -> list[Nest]:
    """The nests of a set of nodes. A split reduction with all its levels among them is one."""
    nests, inner_levels = [], set()
    for node in nodes:
        if node not in inner_levels:
            found = splits.chain_from(node)
            split, chain = found if found and set(found[1]) <= set(nodes) else (None, [node])
            inner_levels.update(chain)
            nests.append(_cached(chain, split))
    return nests


def _cached(chain: list[Snode], split: splits.Split | None) -> Nest:
    known = vars(chain[0]).setdefault("fusecheck_nests", {})
    if split not in known:
        try:
            known[split] = _trace(chain, split)
        except Unsupported as obstacle:
            known[split] = str(obstacle)
        except (AttributeError, TypeError) as error:
            # The node's body has inspected our values, which are not Inductor's.
            known[split] = f"a node that cannot be traced: {error}"
    if isinstance(known[split], str):
        raise Unsupported(known[split])
    nest: Nest = known[split]
    return nest


def _trace(chain: list[Snode], split: splits.Split | None) -> Nest:
    buffer = chain[-1].node
    data = buffer.data
    if not isinstance(data, Pointwise | Reduction):
        raise Unsupported(f"a {type(data).__name__}")
    sizes: dict[sympy.Symbol, sympy.Expr] = {}

    def loops(ranges: Sequence[Any]) -> list[sympy.Expr]:
        made = []
        for size in (V.graph.sizevars.simplify(sympy.sympify(size)) for size in ranges):
            if size == 0:
                raise Unsupported("an empty loop")
            made.append(sympy.S.Zero if size == 1 else symbol(f"i{len(sizes)}"))
            if size != 1:
                sizes[made[-1]] = size
        return made

    outer = loops(data.get_size())
    inner = loops(split.reduction_ranges if split else data.get_reduction_size())
    tracer = _Tracer(sizes, tuple(loop for loop in inner if loop != 0))
    with V.set_ops_handler(tracer):
        if split:
            operand = OpsWrapper._unwrap(split.inner_fn(outer, inner))
            result = tracer.reduction(data.dtype, data.dtype, data.reduction_type, operand)
            tracer.store(buffer.get_name(), buffer.get_layout().make_indexer()(outer), result)
        elif isinstance(data, Reduction):
            buffer.get_store_function()(outer, inner)
        else:
            buffer.get_store_function()(outer)
    values = needed_for([tracer.stored], tracer.values.all())
    if len(values) > _MOST_VALUES:
        raise Unsupported("a very long computation")
    if not any(value.reduced for value in values):
        # A result may not depend on the reduced loops, as a variance's count does not.
        sizes = {loop: size for loop, size in sizes.items() if loop not in inner}
    for value in values:
        if isinstance(value, ir.Indexed):
            _check_fits_int64(value.range(sizes))
    return Nest(chain, sizes, values)


def _check_fits_int64(reach: Range) -> None:
    if any(bound.is_Number and bound > INT64_MAX for bound in reach.bounds):
        raise Unsupported("an index that may overflow")


def _is_positional(value: Value) -> bool:
    """Whether it is one comparison of a position with a constant."""
    parts = value.inputs
    return bool(parts) and all(
        isinstance(x, ir.Position | ir.Constant) and not x.inputs for x in parts
    )


class _Tracer:
    """Takes the calls that a node's body makes to Inductor's `ops`, and spells out each cast."""

    def __init__(self, sizes: dict[sympy.Symbol, sympy.Expr], reduced: tuple[Any, ...]) -> None:
        self.values = Values(sizes)
        self._add, self._sizes, self._reduced = self.values.add, sizes, reduced
        self.stored: ir.Store
        self._guard: Value | None = None
        self._lookups: dict[sympy.Symbol, ir.Lookup] = {}

    def __getattr__(self, op: str) -> Callable[..., Value]:
        if op.startswith("_"):
            raise AttributeError(op)
        return partial(self._apply, op)

    def _apply(self, op: str, *operands: Any, **options: Any) -> Value:
        if op not in dtypes.SIGNATURES or options:
            raise Unsupported(f"the op {op}")
        return self.values.apply(op, *self._promoted(operands))

    def _promoted(self, operands: Sequence[Any]) -> list[Value]:
        typed = [x.dtype for x in operands if isinstance(x, Value)]
        if not typed:
            raise Unsupported("an op of plain numbers")
        dtype = dtypes.common(typed)
        return [
            self.values.cast(x, dtype) if isinstance(x, Value) else self._number(x, dtype)
            for x in operands
        ]

    def _number(self, number: Any, dtype: torch.dtype) -> Value:
        if dtype in dtypes.INTEGERS:
            limits = torch.iinfo(dtype)
            if number not in (0, 1) and not (
                type(number) is int and limits.min <= number <= limits.max
            ):
                raise Unsupported(f"{number} as {dtype}")
            number = int(number)
        elif dtype == torch.bool and number not in (0, 1):
            raise Unsupported(f"{number} as {dtype}")
        return self.constant(number, dtype)

    def constant(self, number: Any, dtype: torch.dtype) -> Value:
        if isinstance(number, sympy.Number):
            number = int(number) if number.is_Integer else float(number)
        return self._add(ir.Constant(number, dtype))

    def identity(self, value: Value) -> Value:
        return value

    def to_dtype(
        self, value: Value, dtype: Any, src_dtype: Any = None, use_compute_types: bool = True
    ) -> Value:
        return self._add(ir.Cast(value, dtype, src_dtype, rounds=not use_compute_types))

    def to_dtype_bitcast(self, value: Value, dtype: Any, src_dtype: Any) -> Value:
        return self._add(ir.Bitcast(value, dtype, src_dtype))

    def where(self, condition: Value, *choices: Any) -> Value:
        condition = self.values.cast(condition, torch.bool)
        chosen, otherwise = self._promoted(choices)
        return self._add(ir.Where(condition, self._only_where(chosen, condition), otherwise))

    def _only_where(self, value: Value, condition: Value) -> Value:
        """Guard a load by `condition`, as `select_scatter` loads everywhere but keeps one place."""
        is_spread = isinstance(value, ir.Load) and condition.axes - value.axes
        if not (is_spread and _is_positional(condition)):
            return value
        assert isinstance(value, ir.Load)
        return self._add(replace(value, guard=self.values.both(value.guard, condition)))

    def _indexed(self, index: sympy.Expr) -> tuple[sympy.Expr, tuple[ir.Lookup, ...]]:
        index = sympy.sympify(index).replace(Identity, lambda inner: inner)
        if not isinstance(index, sympy.Expr):
            raise Unsupported(f"the index {index}")
        used = [name for name in self._lookups if name in index.free_symbols]
        index = index.xreplace({name: lookup_symbol(i) for i, name in enumerate(used)})
        return index, tuple(self._lookups[name] for name in used)

    def load(self, name: str, index: sympy.Expr) -> Value:
        if V.graph.is_unspec_arg(name):
            raise Unsupported("a scalar that is passed from the CPU")
        return self._add(ir.Load(*self._indexed(index), name, V.graph.get_dtype(name), self._guard))

    def index_expr(self, index: sympy.Expr, dtype: torch.dtype) -> Value:
        return self._add(ir.Position(*self._indexed(index), dtype))

    value_expr = index_expr

    def store(self, name: str, index: sympy.Expr, value: Value, mode: str | None = None) -> Value:
        if mode is not None:
            raise Unsupported("an atomic store")
        dtype = V.graph.get_dtype(name)
        value = self.values.cast(value, dtypes.in_registers(dtype))
        self.stored = self._add(ir.Store(*self._indexed(index), name, dtype, value))
        return self.stored

    store_reduction = store

    def indirect_indexing(
        self, value: Value, size: sympy.Expr, check: bool, wrap: bool
    ) -> sympy.Symbol:
        name = symbol(f"tmp{len(self._lookups)}")
        self._lookups[name] = self._add(
            ir.Lookup(value, sympy.sympify(size), self._guard, check, wrap)
        )
        return name

    def masked(self, mask: Value, body: Callable[[], Any], other: float) -> Value:
        outer, mask = self._guard, self.values.cast(mask, torch.bool)
        self._guard = self.values.both(outer, mask)
        value = OpsWrapper._unwrap(body())
        self._guard = outer
        return self.where(mask, value, other)

    def reduction(self, dtype: torch.dtype, source: torch.dtype, kind: str, operand: Any) -> Any:
        takes = dtypes.FLOATS | dtypes.HALVES | (dtypes.WORDS if kind in ("max", "min") else set())
        if not {source, dtype} <= takes or not self._reduced:
            raise Unsupported(f"a reduction of {source}")
        apply, wide = self.values.apply, dtypes.in_registers(source)
        operand = self.values.cast(operand, wide) if isinstance(operand, Value) else None

        def reduce(kind: str, value: Value) -> Value:
            return self._add(ir.Reduce(kind, value, self._reduced))

        if operand and kind in ("sum", "max", "min"):
            return reduce(kind, operand)
        # Welford and online softmax save a looped kernel a pass. A persistent one needs neither.
        if operand and kind == "welford_reduce":
            count = self.index_expr(sympy.prod(self._sizes[x] for x in self._reduced), wide)
            mean = apply("truediv", reduce("sum", operand), count)
            centred = apply("sub", operand, mean)
            return mean, reduce("sum", apply("mul", centred, centred)), count
        if operand and kind == "online_softmax_reduce":
            largest = reduce("max", operand)
            return largest, reduce("sum", apply("exp", apply("sub", operand, largest)))
        raise Unsupported(f"the reduction {kind}")
