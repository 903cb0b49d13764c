"""Symbolic sizes as numbers, and as text that no renamed variable can change."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
from torch.utils._sympy.functions import Identity

from ..scheduler.cost.indices import as_function
from .unbacked import UNBACKED_SIZE, stand_in_within

_LETTERS = "nmkpqrtvw"


class Sizes:
    def __init__(
        self, graph: Any, parameters: Mapping[str, int], supposed: Mapping[Any, int]
    ) -> None:
        """`supposed` has values that replace those which the graph was compiled with."""
        self._graph, self._parameters = graph, parameters
        self._sizevars = sizevars = graph.sizevars
        shape_env = sizevars.shape_env
        examples = getattr(sizevars, "backed_var_to_val", None)  # Renamed in 2.11.
        self._values = dict(sizevars.var_to_val if examples is None else examples)
        for symbol, bounds in shape_env.var_to_range.items():
            if symbol.is_integer and symbol not in self._values:
                self._values[symbol] = sympy.Integer(stand_in_within(bounds))
        self._values |= {symbol: sympy.Integer(value) for symbol, value in supposed.items()}
        self._letters: dict[sympy.Symbol, str] = {}
        self._input_order = self._order_of_inputs()
        # Every layer asks about the same few sizes, and substituting in sympy is slow.
        self.simple = functools.cache(self._simple)
        self.at_example = functools.cache(self._at_example)
        self.strides = functools.cache(self._strides)

    @property
    def symbols(self) -> dict[str, int]:
        values = self._values.items()
        return {symbol.name: int(value) for symbol, value in values if value.is_Integer}

    @property
    def letters(self) -> dict[str, str]:
        """The letter of each symbol that has been shown so far."""
        return {symbol.name: letter for symbol, letter in self._letters.items()}

    def number(self, size: Any) -> int:
        if isinstance(size, int | sympy.Integer):
            return max(0, int(size))
        size = self.at_example(size)
        return max(0, int(size.xreplace(dict.fromkeys(size.free_symbols, sympy.S(UNBACKED_SIZE)))))

    def bytes_of(self, node: Any) -> int:
        """The bytes that a buffer or a view spans. Anything else that has no tensor has 0."""
        return self.number(self.formula_for_bytes(node))

    def formula_for_bytes(self, node: Any) -> Any:
        try:
            sizes, strides = node.get_size(), node.maybe_get_stride()
            width = node.get_dtype().itemsize
        except (AttributeError, NotImplementedError):
            return 0
        if strides is not None:
            sizes = [size for size, stride in zip(sizes, strides, strict=False) if stride != 0]
        return sympy.prod(sizes) * width

    def text(self, dimensions: Iterable[Any]) -> str:
        return " x ".join(self.formula(size) for size in dimensions) or "1"

    def formula(self, size: Any) -> str:
        size = self.simple(size)
        for symbol in sorted(size.free_symbols & self._values.keys(), key=self.age):
            if symbol not in self._letters:
                lap, at = divmod(len(self._letters), len(_LETTERS))
                self._letters[symbol] = _LETTERS[at] * (lap + 1)
        return show(size, self._letters)

    def _at_example(self, expr: Any) -> sympy.Expr:
        return self.simple(expr).xreplace(self._values).replace(Identity, lambda inner: inner)

    def _strides(self, index: sympy.Expr, loops: tuple[sympy.Symbol, ...]) -> dict[Any, int]:
        """How far the first step of each loop moves `index`, for those that move it."""
        index = self.at_example(index)
        at = as_function(index)
        moves = {x: int(abs(at({x: 1}) - at({}))) for x in loops if x in index.free_symbols}
        return {loop: stride for loop, stride in moves.items() if stride}

    def in_users_words(self, expr: Any, variables: Mapping[Any, str] | None = None) -> str:
        expr = self.simple(expr)
        names = {symbol: self._users_name(symbol) for symbol in expr.free_symbols}
        return show(expr, {**names, **(variables or {})}).replace("//", " // ")

    def is_unbacked(self, expr: Any) -> bool:
        return any(map(self._sizevars.shape_env.is_unbacked_symint, self.simple(expr).free_symbols))

    def _users_name(self, symbol: sympy.Symbol) -> str:
        """The workload's parameter that has this size's value, or else the size's origin."""
        value = self._values.get(symbol)
        if value is None:
            return "loaded"  # A value read from another tensor.
        named = [name for name, given in self._parameters.items() if given == value]
        rivals = [s for s in self._input_order if self._values.get(self.simple(s)) == value]
        if (
            len(named) == 1
            and not self.is_unbacked(symbol)
            and symbol in map(self.simple, rivals[:1])
        ):
            return named[0]
        for source in self._sizevars.shape_env.var_to_sources.get(symbol, ())[:1]:
            text = source.name() if callable(source.name) else source.name  # A property from 2.10.
            text = re.sub(r"[LG]\['(\w+)'\]", r"\1", text)
            return re.sub(r"\.size\(\)\[(\d+)\]", r".size(\1)", text)
        return self.formula(symbol)

    def _simple(self, size: Any) -> sympy.Expr:
        size = sympy.sympify(size).xreplace(self._sizevars.inv_precomputed_replacements)
        return size.xreplace(self._sizevars.replacements)

    def age(self, symbol: sympy.Symbol) -> tuple[int, int, str]:
        # Backed symbols are named after the user's variables, unbacked ones are counted.
        return self._input_order.get(symbol, len(self._input_order)), len(symbol.name), symbol.name

    def _order_of_inputs(self) -> dict[sympy.Symbol, int]:
        order: dict[sympy.Symbol, int] = {}
        for value in self._graph.graph_inputs.values():
            if isinstance(value, sympy.Symbol):
                order.setdefault(value, len(order))
        return order


def show(expr: sympy.Expr, names: dict[sympy.Symbol, str]) -> str:
    """Python's notation, with few brackets and terms in an order that depends on `names` alone."""

    def tight(part: sympy.Expr) -> str:
        text = show(part, names)
        bare = part.is_Integer or text.isidentifier() or type(part).__name__ in ("Min", "Max")
        bare = bare or part.is_Symbol
        return text if bare else f"({text})"

    def ordered(texts: Iterable[str]) -> Sequence[str]:
        return sorted(
            texts, key=lambda text: (text.startswith("-"), text.lstrip("-").isdigit(), text)
        )

    kind, args = type(expr).__name__, expr.args
    if expr.is_Symbol:
        return names.get(expr, expr.name)
    if kind == "Identity":
        return show(args[0], names)
    if expr.is_Add:
        return " + ".join(ordered(show(arg, names) for arg in args)).replace("+ -", "- ")
    if expr.is_Mul:
        factor, rest = expr.as_coeff_Mul()
        product = "*".join(ordered(map(tight, sympy.Mul.make_args(rest))))
        return {1: "", -1: "-"}.get(factor, f"{factor}*") + product
    if expr.is_Pow:
        return f"{tight(args[0])}**{tight(args[1])}"
    if kind in ("FloorDiv", "CleanDiv"):
        return f"{tight(args[0])}//{tight(args[1])}"
    if kind in ("Mod", "PythonMod"):
        return f"{tight(args[0])}%{tight(args[1])}"
    if kind == "ModularIndexing":
        divided = tight(args[0]) if args[1] == 1 else f"{tight(args[0])}//{tight(args[1])}"
        return f"{divided}%{tight(args[2])}"
    if kind in ("Min", "Max"):
        return f"{kind.lower()}({', '.join(ordered(show(arg, names) for arg in args))})"
    return f"{kind}({', '.join(show(arg, names) for arg in args)})" if args else str(expr)
