"""Reading one of Inductor's nodes as a nest of loops around a few values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.common import pointwise_overrides_data
from torch._inductor.virtualized import OpsWrapper, V
from torch.utils._sympy.functions import Identity

from . import splits
from .values import Unsupported, Value, Values, lookup_symbol, needed_for, symbol

_ELEMENTWISE = {
    *[
        "constant",
        "identity",
        "to_dtype",
        "to_dtype_bitcast",
        "where",
        "add",
        "sub",
        "mul",
        "truediv",
        "neg",
        "abs",
        "reciprocal",
        "square",
        "pow",
        "sqrt",
        "rsqrt",
        "exp",
        "exp2",
        "expm1",
        "log",
        "log2",
        "log10",
        "log1p",
        "sin",
        "cos",
        "tan",
        "tanh",
        "sinh",
        "cosh",
        "erf",
        "erfc",
        "sigmoid",
        "relu",
        "fma",
        "maximum",
        "minimum",
        "sign",
        "signbit",
        "copysign",
        "floor",
        "ceil",
        "round",
        "trunc",
        "isnan",
        "isinf",
        "ldexp",
        "floordiv",
        "truncdiv",
        "mod",
        "fmod",
        "remainder",
        "div_rn",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "and_",
        "or_",
        "xor",
        "lshift",
        "rshift",
        "logical_and",
        "logical_or",
        "logical_xor",
        "logical_not",
        "bitwise_and",
        "bitwise_or",
        "bitwise_xor",
        "bitwise_not",
        "bitwise_left_shift",
        "bitwise_right_shift",
    ],
    *pointwise_overrides_data,
}
_REDUCIBLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MOST_VALUES = 400


@dataclass(eq=False)
class Nest:
    nodes: list[Any]
    """The scheduler's node, or all levels of a split reduction. The last owns the buffer."""
    sizes: dict[sympy.Symbol, sympy.Expr]
    """The size of each loop."""
    values: list[Value]
    """In order of computation. The last is the store."""

    @property
    def store(self) -> Value:
        return self.values[-1]

    @cached_property
    def loads(self) -> list[Value]:
        return [value for value in self.values if value.op == "load"]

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


def nests_of(nodes: Sequence[Any]) -> list[Nest]:
    """The nests of a set of nodes. A split reduction with all its levels among them is one."""
    nests, inner_levels = [], set()
    for node in nodes:
        if node not in inner_levels:
            found = splits.chain_from(node)
            split, chain = found if found and set(found[1]) <= set(nodes) else (None, [node])
            inner_levels.update(chain)
            nests.append(_cached(chain, split))
    return nests


def _cached(chain: list[Any], split: splits.Split | None) -> Nest:
    known = vars(chain[0]).setdefault("fusecheck_nests", {})
    if split not in known:
        try:
            known[split] = _trace(chain, split)
        except Unsupported as obstacle:
            known[split] = str(obstacle)
        except (AttributeError, TypeError) as error:  # A body that looks into its values.
            known[split] = f"a node that cannot be traced: {error}"
    if isinstance(known[split], str):
        raise Unsupported(known[split])
    nest: Nest = known[split]
    return nest


def _trace(chain: list[Any], split: splits.Split | None) -> Nest:
    buffer = chain[-1].node
    data = buffer.data
    if not isinstance(data, ir.Pointwise | ir.Reduction):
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
        elif isinstance(data, ir.Reduction):
            buffer.get_store_function()(outer, inner)
        else:
            buffer.get_store_function()(outer)
    order = tracer.values.all()
    values = needed_for(order[-1:], order)
    if len(values) > _MOST_VALUES:
        raise Unsupported("a very long computation")
    if not any(value.reduced for value in values):  # Such as the count of a variance.
        sizes = {loop: size for loop, size in sizes.items() if loop not in inner}
    return Nest(chain, sizes, values)


class _Tracer:
    """Takes the calls that a node's body makes to Inductor's `ops`."""

    def __init__(self, sizes: dict[sympy.Symbol, sympy.Expr], reduced: tuple[Any, ...]) -> None:
        self.values = Values(sizes)
        self._make, self._sizes, self._reduced = self.values.make, sizes, reduced
        self._guard: Value | None = None
        self._lookups: dict[sympy.Symbol, Value] = {}

    def __getattr__(self, op: str) -> Callable[..., Value]:
        if op.startswith("_"):
            raise AttributeError(op)
        return partial(self._elementwise, op)

    def _elementwise(self, op: str, *args: Any, **kwargs: Any) -> Value:
        symbolic = any(getattr(arg, "free_symbols", None) for arg in args)
        if op not in _ELEMENTWISE or symbolic or any(isinstance(x, Value) for x in kwargs.values()):
            raise Unsupported(f"the op {op}")
        return self._make(op, *args, **kwargs)

    def _access(self, op: str, what: Any, index: Any, third: Value | None) -> Value:
        index = sympy.sympify(index).replace(Identity, lambda inner: inner)
        if any(abs(number) >= 2**30 for number in sympy.expand(index).atoms(sympy.Integer)):
            raise Unsupported("an index that may overflow")
        used = [name for name in self._lookups if name in index.free_symbols]
        index = index.xreplace({name: lookup_symbol(i) for i, name in enumerate(used)})
        return self._make(op, what, index, third, *(self._lookups[name] for name in used))

    def load(self, name: str, index: Any) -> Value:
        if V.graph.is_unspec_arg(name):
            raise Unsupported("a scalar that is passed from the CPU")
        return self._access("load", name, index, self._guard)

    def index_expr(self, index: Any, dtype: torch.dtype) -> Value:
        return self._access("index_expr", dtype, index, None)

    value_expr = index_expr

    def store(self, name: str, index: Any, value: Value, mode: str | None = None) -> Value:
        if mode is not None:
            raise Unsupported("an atomic store")
        return self._access("store", name, index, value)

    store_reduction = store

    def indirect_indexing(self, value: Value, size: Any, check: bool, wrap: bool) -> sympy.Symbol:
        name = symbol(f"tmp{len(self._lookups)}")
        size = sympy.sympify(size)
        self._lookups[name] = self._make("lookup", value, size, self._guard, check, wrap)
        return name

    def masked(self, mask: Value, body: Callable[[], Any], other: float) -> Value:
        outer = self._guard
        self._guard = mask if outer is None else self._make("and_", outer, mask)
        value = OpsWrapper._unwrap(body())
        self._guard = outer
        return self._make("choose", mask, value, other)

    def reduction(self, dtype: torch.dtype, source: torch.dtype, kind: str, operand: Any) -> Any:
        if source not in _REDUCIBLE or dtype not in _REDUCIBLE or not self._reduced:
            raise Unsupported(f"a reduction of {source}")
        make, wide = self._make, torch.promote_types(source, torch.float32)

        def reduce(kind: str, value: Value) -> Value:
            return make("reduce", kind, wide, value, self._reduced)

        if kind in ("sum", "max", "min"):
            return reduce(kind, operand)
        # These two save a looped kernel a pass, which costs nothing over registers.
        if kind == "welford_reduce":
            count = self.index_expr(sympy.prod(self._sizes[x] for x in self._reduced), wide)
            mean = make("truediv", reduce("sum", operand), count)
            centred = make("sub", operand, mean)
            return mean, reduce("sum", make("mul", centred, centred)), count
        if kind == "online_softmax_reduce":
            largest = reduce("max", operand)
            return largest, reduce("sum", make("exp", make("sub", operand, largest)))
        raise Unsupported(f"the reduction {kind}")
