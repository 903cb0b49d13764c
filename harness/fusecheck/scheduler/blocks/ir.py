"""The IR of block kernels: typed values that vary along axes. docs/blocks.md explains it."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import sympy
import torch

from ..ranges import Range, Unprovable, range_of
from . import dtypes
from .dtypes import Unsupported

Kind = TypeVar("Kind", bound="Value")
Sizes = Mapping[sympy.Symbol, sympy.Expr]


def symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def lookup_symbol(position: int) -> sympy.Symbol:
    """The symbol that stands, within an index, for the access's lookup at `position`."""
    return symbol(f"indirect{position}")


@dataclass(eq=False)
class Value:
    dtype: torch.dtype = field(init=False, repr=False)
    """The dtype that the value has in registers."""
    axes: frozenset[sympy.Symbol] = field(init=False, repr=False)
    """Its shape: the axes along which it varies."""
    inputs: list["Value"] = field(init=False, repr=False)

    def infer_dtype(self) -> torch.dtype:
        """Raises Unsupported if the operands' dtypes do not fit."""
        raise NotImplementedError

    @property
    def reduced(self) -> frozenset[sympy.Symbol]:
        return frozenset()

    @property
    def parts(self) -> dict[str, Any]:
        return {x.name: getattr(self, x.name) for x in dataclasses.fields(self) if x.init}

    def infer_inputs(self) -> list["Value"]:
        parts = (
            x for part in self.parts.values() for x in (part if type(part) is tuple else [part])
        )
        return [part for part in parts if isinstance(part, Value)]

    def infer_axes(self, sizes: Sizes) -> frozenset[sympy.Symbol]:
        return frozenset(axis for operand in self.inputs for axis in operand.axes) - self.reduced

    def with_inputs(self: Kind, new: Mapping["Value", "Value"], **changes: Any) -> Kind:
        def moved(part: Any) -> Any:
            if type(part) is tuple:
                return tuple(map(moved, part))
            return new[part] if isinstance(part, Value) else part

        return type(self)(**{name: moved(part) for name, part in self.parts.items()} | changes)


@dataclass(eq=False)
class Constant(Value):
    number: bool | int | float
    of: torch.dtype

    def infer_dtype(self) -> torch.dtype:
        if not isinstance(self.number, bool | int | float):
            raise Unsupported(f"the constant {self.number!r}")
        return dtypes.in_registers(self.of)


@dataclass(eq=False)
class Apply(Value):
    """An op of `dtypes.SIGNATURES`."""

    op: str
    operands: tuple[Value, ...]

    def infer_dtype(self) -> torch.dtype:
        return dtypes.result_of(self.op, [operand.dtype for operand in self.operands])


@dataclass(eq=False)
class Cast(Value):
    operand: Value
    to: torch.dtype
    source: torch.dtype | None = None
    """The dtype that the operand has in the program."""
    rounds: bool = False
    """Whether a 16-bit float is really made, and not left in float32."""

    def infer_dtype(self) -> torch.dtype:
        return dtypes.known(self.to) if self.rounds else dtypes.in_registers(self.to)


@dataclass(eq=False)
class Bitcast(Value):
    operand: Value
    to: torch.dtype
    source: torch.dtype

    def infer_dtype(self) -> torch.dtype:
        is_source = self.operand.dtype in (self.source, dtypes.in_registers(self.source))
        if not is_source or self.source.itemsize != self.to.itemsize:
            raise Unsupported(f"the bits of {self.operand.dtype} as {self.to}")
        return dtypes.in_registers(self.to)


@dataclass(eq=False)
class Round(Value):
    """Its operand as a store and a load would leave it. `rounding.py` says where that is needed."""

    operand: Value
    stored_as: torch.dtype

    def infer_dtype(self) -> torch.dtype:
        return _expect(self.operand, dtypes.in_registers(self.stored_as))


@dataclass(eq=False)
class Where(Value):
    condition: Value
    chosen: Value
    otherwise: Value

    def infer_dtype(self) -> torch.dtype:
        _expect(self.condition, torch.bool)
        return _expect(self.otherwise, self.chosen.dtype)


@dataclass(eq=False)
class Reduce(Value):
    kind: str
    """The kind of reduction: `sum`, `max` or `min`."""
    operand: Value
    along: tuple[sympy.Symbol, ...]

    @property
    def reduced(self) -> frozenset[sympy.Symbol]:
        return frozenset(self.along)

    def infer_dtype(self) -> torch.dtype:
        takes = dtypes.FLOATS if self.kind == "sum" else dtypes.FLOATS | dtypes.WORDS
        if self.kind not in ("sum", "max", "min") or self.operand.dtype not in takes:
            raise Unsupported(f"the {self.kind} of {self.operand.dtype}")
        return self.operand.dtype


@dataclass(eq=False)
class OnlineSum(Reduce):
    """The sum of `exp((operand - largest) * scale)`, taken in the pass that finds `largest`.

    An infinite `largest` counts as 0.
    """

    largest: Reduce
    scale: Value

    def infer_dtype(self) -> torch.dtype:
        largest = self.largest
        if (largest.kind, largest.operand, largest.along) != ("max", self.operand, self.along):
            raise Unsupported("an online sum beside another value's maximum")
        if not self.scale.axes.isdisjoint(self.along):
            raise Unsupported("an online sum whose scale varies along the row")
        return _expect(self.scale, super().infer_dtype())


@dataclass(eq=False)
class Dot(Reduce):
    """The sum of `operand * weight`, whose factors have the dtypes `of`, added in float32."""

    weight: Value
    of: tuple[torch.dtype, torch.dtype]

    def infer_dtype(self) -> torch.dtype:
        for factor, dtype in zip((self.operand, self.weight), self.of, strict=True):
            _expect(factor, dtypes.in_registers(dtype))
        return torch.float32


@dataclass(eq=False)
class Lookup(Value):
    """A number from data, used as an index below `size`.

    It is never narrower than the kernel's index dtype.
    """

    operand: Value
    size: sympy.Expr
    guard: Value | None
    checks: bool
    wraps: bool
    """Whether negative numbers count from the end."""

    def infer_dtype(self) -> torch.dtype:
        _expect(self.guard, torch.bool)
        if self.operand.dtype not in dtypes.SIGNED | {torch.uint8}:
            raise Unsupported(f"an index of {self.operand.dtype}")
        return torch.int64 if self.operand.dtype == torch.int64 else torch.int32


@dataclass(eq=False)
class Indexed(Value):
    index: sympy.Expr
    """An expression in the axes, the graph's sizes, and a `lookup_symbol` for each lookup."""
    lookups: tuple[Lookup, ...]

    def infer_axes(self, sizes: Sizes) -> frozenset[sympy.Symbol]:
        return super().infer_axes(sizes).union(x for x in self.index.free_symbols if x in sizes)

    def range(self, sizes: Sizes) -> Range:
        """Bounds on the index that hold wherever the value is used. Masked lanes may overflow."""
        limits = {**sizes, **{lookup_symbol(i): x.size for i, x in enumerate(self.lookups)}}
        try:
            return range_of(self.index, limits)
        except Unprovable as error:
            raise Unsupported(str(error)) from None


@dataclass(eq=False)
class Position(Indexed):
    """An index used as a number. It is computed in the kernel's index width, and then cast."""

    of: torch.dtype

    def infer_dtype(self) -> torch.dtype:
        return dtypes.in_registers(self.of)


@dataclass(eq=False)
class Access(Indexed):
    buffer: str
    stored_as: torch.dtype


@dataclass(eq=False)
class Load(Access):
    guard: Value | None = None
    """The load reads nothing where this mask is false."""

    def infer_dtype(self) -> torch.dtype:
        _expect(self.guard, torch.bool)
        return dtypes.in_registers(self.stored_as)


@dataclass(eq=False)
class Store(Access):
    value: Value

    def infer_dtype(self) -> torch.dtype:
        return _expect(self.value, dtypes.in_registers(self.stored_as))


def _expect(value: Value | None, dtype: torch.dtype) -> torch.dtype:
    if value is not None and value.dtype != dtype:
        raise Unsupported(f"{value.dtype} where {dtype} is needed")
    return dtype


def bare(value: Value) -> Value:
    """`value` without the casts around it that change nothing in registers."""
    while isinstance(value, Cast) and value.dtype == value.operand.dtype and not value.rounds:
        value = value.operand
    return value


def is_settled(value: Value, stored_as: torch.dtype) -> bool:
    """Whether `value` would be the same number after a store and a load in `stored_as`."""
    is_half = stored_as in dtypes.HALVES
    if not is_half and stored_as not in dtypes.FLOATS:
        return True
    match bare(value):
        case Round(stored_as=dtype) | Load(stored_as=dtype) | Bitcast(to=dtype):
            return dtype == stored_as or not is_half
        case Cast(operand=operand):
            return operand.dtype in (stored_as, torch.bool) or not is_half
        case Constant(number=number):
            return not is_half or abs(number) in (0, 1, math.inf)
        case Reduce(kind="max" | "min", operand=operand) if is_half:
            return is_settled(operand, stored_as)
        case Where(chosen=chosen, otherwise=otherwise):
            return is_settled(chosen, stored_as) and is_settled(otherwise, stored_as)
        case Apply(op="neg" | "abs", operands=(operand,)):
            return is_settled(operand, stored_as)
        case Apply(op="maximum" | "minimum" | "relu", operands=operands):
            return not is_half or all(is_settled(x, stored_as) for x in operands)
        case Apply(op=op):
            # Most other ops end in a product, which a consumer could contract into an FMA.
            return not is_half and op in ("add", "sub", "fma")
    return not is_half


def is_expensive(value: Value) -> bool:
    return isinstance(value, Apply) and value.op in dtypes.EXPENSIVE


def is_slow(value: Value) -> bool:
    """Whether `value` is an expensive op or one in float64.

    A division does not count, since a tile gains nothing from sharing one.
    """
    is_wide = value.dtype == torch.float64
    return isinstance(value, Apply) and (is_wide or value.op in dtypes.EXPENSIVE)


class Values:
    """Types each value, makes each distinct one once, and keeps them in an order that can run."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._known: dict[Any, Any] = {}

    def add(self, value: Kind) -> Kind:
        # Numbers are compared by repr, since 0.0, -0.0, 0 and False are all equal.
        parts = (repr(x) if isinstance(x, int | float) else x for x in value.parts.values())
        key = (type(value), *parts)
        if key not in self._known:
            value.inputs = value.infer_inputs()
            value.dtype, value.axes = value.infer_dtype(), value.infer_axes(self._sizes)
            self._known[key] = value
        known: Kind = self._known[key]
        return known

    def apply(self, op: str, *operands: Value) -> Value:
        return self.add(Apply(op, operands))

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        return value if value.dtype == dtype else self.add(Cast(value, dtype))

    def both(self, outer: Value | None, inner: Value | None) -> Value | None:
        """The conjunction of two guards, either of which may be None."""
        return self.apply("and_", outer, inner) if outer and inner else outer or inner

    def all(self) -> list[Value]:
        return list(self._known.values())


def needed_for(
    roots: Iterable[Value], order: list[Value], is_known: Callable[[Value], bool] = lambda _: False
) -> list[Value]:
    """`roots` and all that they are computed from, in `order`. The search stops at known values."""
    needed = {root for root in roots if not is_known(root)}
    for value in reversed(order):
        if value in needed:
            needed.update(operand for operand in value.inputs if not is_known(operand))
    return [value for value in order if value in needed]
