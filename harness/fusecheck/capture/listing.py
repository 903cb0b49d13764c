"""Listing an FX graph, Dynamo's or Inductor's, for a reproducer."""

import functools
import itertools
import math
import operator
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._inductor import config
from torch.utils._pytree import tree_leaves

from ..common.formulas import evaluate
from ..common.schemas import mutated_arguments
from ..plan import listing
from ..plan.listing import INPUT, OPAQUE, OUTPUT, SIZE_LETTERS, Listing, Node, Size, Tensor
from .collectives import group_among
from .sizes import show
from .unbacked import stand_in_within

_MOST_CHECKS, _MOST_TERMS = 16, 9
_SMALL_BOUND = 1 << 16
"""A larger bound on a size only keeps an index within 32 bits."""
_SYMBOLIC = torch.SymInt, torch.SymBool
_ASSERTION = re.compile(r"_assert|sym_constrain_range|^_check")
_IN_PLACE = re.compile(r"[^_]_$|^(setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor))$")
_MODULES = torch, torch.nn.functional, torch.linalg, torch.special, torch.fft, torch._C, torch.amp
# These options decide where code is kept and how it is run, not what is generated.
_IRRELEVANT_OPTION = re.compile(
    r"cache|^trace\.|cudagraph|compile_threads|at_compile_time|cubin|^aot_inductor|shape_padding"
    r"|^bundle|^worker|vec_isa_ok"
)


class _NotTorchs(Exception):
    """An op or an argument that a script with torch alone cannot spell."""


def list_lowered(
    graphs: Sequence[fx.Graph],
    shape_env: Any,
    lowered: Mapping[fx.Node, Any],
    stored: Collection[fx.Node] = (),
    dataflow: Sequence[fx.Node] = (),
) -> Listing:
    """`lowered` has Inductor's value for each node, whose strides may not be eager's."""
    lister = _Lister(shape_env, lowered, is_dynamos=False)
    found = lister.listing(graphs)
    for node in filter(lister.positions.__contains__, stored):
        found.nodes[lister.positions[node]].is_stored = True
    found.dataflow = [lister.positions.get(node, 0) for node in dataflow]
    return found


def list_traced(graph: fx.Graph, shape_env: Any, options: Mapping[str, Any]) -> Listing:
    """`options` are those of `torch.compile`, which take effect only within the backend."""
    lister = _Lister(shape_env, {}, is_dynamos=True)
    with config.patch({name: value for name, value in options.items() if name in config._config}):
        found = lister.listing([graph])
    sharers: dict[int, list[tuple[int, Any]]] = {}
    for node in graph.find_nodes(op="placeholder"):
        if isinstance(value := _value(node), torch.Tensor) and _is_dense(value):
            sharers.setdefault(value.untyped_storage()._cdata, []).append(
                (lister.positions[node], value)
            )
    for inputs in sharers.values():
        for position, value in inputs:
            tensor = found.nodes[position].tensor
            assert tensor is not None
            tensor.offset = lister.example(value.storage_offset())
            tensor.storage = inputs[0][0] if len(inputs) > 1 else None
    return found


class _Lister:
    def __init__(self, shape_env: Any, lowered: Mapping[fx.Node, Any], is_dynamos: bool) -> None:
        self._shape_env, self._lowered, self._is_dynamos = shape_env, lowered, is_dynamos
        self._listing = Listing([], options=dict(_changed_options()))
        self._names: dict[sympy.Symbol, str] = {}
        self.positions: dict[fx.Node, int] = {}
        self._parts: dict[fx.Node, tuple[int, Any]] = {}
        """For an opaque op's nested results: the op's position, and each one's flat number."""
        self._formula = functools.cache(self._as_formula)

    def listing(self, graphs: Sequence[fx.Graph]) -> Listing:
        self._listing.nodes = self._nodes([node for graph in graphs for node in graph.nodes])
        self._listing.checks = list(dict.fromkeys(self._checks()))[:_MOST_CHECKS]
        return self._listing

    def example(self, size: Any) -> int:
        expr = sympy.sympify(size.node.expr if isinstance(size, _SYMBOLIC) else size)
        return int(expr.xreplace({x: self._example_of(x) for x in expr.free_symbols}))

    def _nodes(self, nodes: Sequence[fx.Node], keeps_parameters: bool = False) -> list[Node]:
        listed: list[Node] = []
        for node in nodes:
            is_part = node.target is operator.getitem and node.args[0] in self._parts
            found = self._part(node) if is_part else self._node(node)
            if not found and keeps_parameters and node.op == "placeholder":
                found = Node(INPUT)
            if found:
                self.positions[node] = len(listed)
                if found.parts:
                    numbers = _numbered(_value(node), itertools.count())
                    self._parts[node] = len(listed), numbers
                listed.append(found)
        return listed

    def _part(self, node: fx.Node) -> Node | None:
        """List a `getitem` of an opaque op, whose stand-in returns one flat tuple of tensors."""
        whole, numbers = self._parts[node.args[0]]
        if isinstance(number := numbers[node.args[1]], list):
            self._parts[node] = whole, number
        if not isinstance(number, int):
            return None
        binds = self._binds(value := _value(node))
        args = [{"node": whole}, number]
        return Node("operator.getitem", args, tensor=self._tensor(value, node), binds=binds)

    def _node(self, node: fx.Node) -> Node | None:
        """List one FX node. A size gets no node, since each use spells out its formula."""
        value = _value(node)
        if node.op == "output":
            results = (x for x in tree_leaves(node.args) if isinstance(x, fx.Node))
            args = [{"node": self.positions[x]} for x in results if x in self.positions]
            return Node(OUTPUT, args, {"is_sequence": isinstance(node.args[0], list | tuple)})
        if node.op in ("placeholder", "get_attr"):
            tensor = self._tensor(value if value is not None else _attribute(node), node)
            return Node(INPUT, tensor=tensor, is_stored=True) if tensor else None
        name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
        binds = self._binds(value)
        if _ASSERTION.search(name) or (_is_size(value) and not binds):
            return None
        written = [*mutated_arguments(node.target, node.args, node.kwargs)]
        if not isinstance(node.target, torch._ops.OpOverload) and _IN_PLACE.search(name):
            written = tree_leaves(node.args[:1]) * (name not in ("and_", "or_", "not_"))
        found = Node(OPAQUE, tensor=self._tensor(value, node), binds=binds)
        found.writes = [self.positions[x] for x in written if x in self.positions]
        try:
            op, args = self._op(node), [self._argument(x) for x in node.args]
            found.kwargs = {key: self._argument(x) for key, x in node.kwargs.items()}
            found.op, found.args = op, args
        except _NotTorchs:
            operands = (x for x in node.all_input_nodes if isinstance(_value(x), torch.Tensor))
            found.args = [{"node": self.positions[x]} for x in operands if x in self.positions]
            if isinstance(value, list | tuple):
                found.parts = [x for part in tree_leaves(value) if (x := self._tensor(part))]
        return found

    def _op(self, node: fx.Node) -> str:
        target = node.target
        name = getattr(target, "__name__", "")
        if isinstance(target, torch._ops.OpOverload):
            op = str(target)
        elif isinstance(target, torch._ops.HigherOrderOperator):
            op = f"higher_order.{name}"
        else:
            op = f"operator.{name}" if getattr(operator, name, None) is target else ""
        if listing.is_torchs_op(op):
            return op
        if self._is_dynamos:
            if op.startswith("operator.") or op == "higher_order.tag_activation_checkpoint":
                return op
            if node.op == "call_method" and hasattr(torch.Tensor, target):
                return f"method.{target}"
            if target is getattr:
                return "getattr"
            if isinstance(target, torch._ops.OpOverloadPacket):
                if listing.is_torchs_op(f"{target}.default"):
                    return f"{target}.default"
            elif module := next((x for x in _MODULES if getattr(x, name, None) is target), None):
                return f"{module.__name__}.{name}"
        raise _NotTorchs

    def _argument(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            if value in self.positions and not _is_size(_value(value)):
                return {"node": self.positions[value]}
            if isinstance(module := _attribute(value), fx.GraphModule):
                self._listing.functions.append(self._nodes([*module.graph.nodes], True))
                return {"function": len(self._listing.functions) - 1}
            if (value := _value(value)) is None:
                raise _NotTorchs
        if isinstance(value, torch.SymInt):
            size = self._size(value)
            return size if isinstance(size, int) else {"size": size}
        if isinstance(value, torch.SymBool | torch.SymFloat) and value.node.hint is not None:
            value = value.node.hint
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float):
            return value
        if isinstance(value, str):
            if listing.is_torchs_word(value):
                return value
            if group := group_among([value]):
                self._listing.ranks = max(self._listing.ranks, len(group))
                return {"group": len(group)}
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"device": value.type}
        if isinstance(value, list | tuple):
            parts = [self._argument(part) for part in value]
            return {"tuple": parts} if isinstance(value, tuple) else parts
        if isinstance(value, slice):
            return {"slice": [self._argument(x) for x in (value.start, value.stop, value.step)]}
        if isinstance(value, dict) and all(str(key).isupper() for key in value):  # Kernel options.
            return {"dict": [[key, self._argument(part)] for key, part in value.items()]}
        if value is Ellipsis:
            return {"ellipsis": None}
        raise _NotTorchs

    def _tensor(self, value: Any, node: fx.Node | None = None) -> Tensor | None:
        if not isinstance(value, torch.Tensor) or not _is_dense(value):
            return None
        strides = _lowered_strides(self._lowered.get(node), value.dim()) or value.stride()
        return Tensor(
            str(value.dtype).removeprefix("torch."),
            [self._size(size) for size in value.shape],
            [self._size(stride) for stride in strides],
            value.device.type,
            self._is_dynamos and value.requires_grad,
        )

    def _binds(self, value: Any) -> dict[str, int | None]:
        places: Any = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
        return {
            self._name(size.node.expr): place
            for place, size in places
            if isinstance(size, torch.SymInt)
            and size.node.expr.is_Symbol
            and size.node.expr not in self._names
            and self._shape_env.is_unbacked_symint(size.node.expr)
        }

    def _size(self, size: Any) -> Size:
        if isinstance(size, int | sympy.Integer):
            return int(size)
        return self._formula(size.node.expr if isinstance(size, torch.SymInt) else size)

    def _as_formula(self, expr: sympy.Expr) -> Size:
        """A formula that Python's arithmetic cannot spell becomes its example."""
        if not expr.free_symbols:
            return int(expr)
        text = show(expr, {x: self._name(x) for x in sorted(expr.free_symbols, key=str)})
        try:
            evaluate(text, self._listing.sizes)
        except ValueError:
            return self.example(expr)
        return text

    def _name(self, symbol: sympy.Symbol) -> str:
        if symbol not in self._names:
            lap, at = divmod(len(self._names), len(SIZE_LETTERS))
            name = self._names[symbol] = f"{SIZE_LETTERS[at]}{lap or ''}"
            self._listing.sizes[name] = int(self._example_of(symbol))
            self._listing.unbacked += [name] * self._shape_env.is_unbacked_symint(symbol)
        return self._names[symbol]

    def _example_of(self, symbol: sympy.Symbol) -> Any:
        shape_env = self._shape_env
        examples = getattr(shape_env, "backed_var_to_val", None)  # Renamed in 2.11.
        examples = shape_env.var_to_val if examples is None else examples
        if symbol in examples:
            return examples[symbol]
        return sympy.Integer(stand_in_within(shape_env.var_to_range[symbol]))

    def _checks(self) -> Iterator[tuple[Size, str, Size]]:
        if not self._names:
            return
        for symbol, name in self._names.items():
            bounds = self._shape_env.var_to_range.get(symbol)
            if bounds is not None and bounds.upper < _SMALL_BOUND:
                yield name, "<=", int(bounds.upper)
        asserts = itertools.chain(*self._shape_env.deferred_runtime_asserts.values())
        for fact in (x.expr for x in (*self._shape_env.guards, *asserts)):
            fact = fact.xreplace(self._shape_env.replacements)
            if self._is_telling(fact):
                left, right = self._size(fact.lhs), self._size(fact.rhs)
                if isinstance(left, str) or isinstance(right, str):
                    yield left, fact.rel_op, right

    def _is_telling(self, fact: Any) -> bool:
        """Whether a guard is worth listing.

        Of the hundreds, most come back from tracing the ops.
        """
        if not fact.is_Relational or not fact.free_symbols <= self._names.keys():
            return False
        if sum(1 for _ in sympy.preorder_traversal(fact)) > _MOST_TERMS:
            return False
        if fact.rel_op == "==" or any(map(self._shape_env.is_unbacked_symint, fact.free_symbols)):
            return True
        is_bound = fact.rel_op != "!=" and all(side.is_Atom for side in fact.args)
        return is_bound and all(2 < number < _SMALL_BOUND for number in fact.atoms(sympy.Integer))


def _value(node: fx.Node) -> Any:
    return node.meta.get("val", node.meta.get("example_value"))


def _attribute(node: fx.Node) -> Any:
    if node.op != "get_attr":
        return None
    return operator.attrgetter(node.target)(node.graph.owning_module)


def _numbered(results: Any, counter: Iterator[int]) -> Any:
    if isinstance(results, list | tuple):
        return [_numbered(part, counter) for part in results]
    return next(counter) if isinstance(results, torch.Tensor) and _is_dense(results) else None


def _is_size(value: Any) -> bool:
    if isinstance(value, tuple):
        return bool(value) and all(map(_is_size, value))
    return isinstance(value, (int, *_SYMBOLIC))


def _is_dense(tensor: torch.Tensor) -> bool:
    is_wrapper = hasattr(tensor, "__tensor_flatten__")
    return tensor.layout == torch.strided and not tensor.is_nested and not is_wrapper


def _lowered_strides(value: Any, dimensions: int) -> Sequence[Any] | None:
    try:
        strides = value.maybe_get_stride()
    except (AttributeError, NotImplementedError):
        return None
    return strides if strides is not None and len(strides) == dimensions else None


def _changed_options() -> Iterator[tuple[str, Any]]:
    for name, entry in config._config.items():
        if entry.alias is None and not getattr(entry, "deprecated", False):
            value = getattr(config, name, None)
            is_changed = listing.is_plain_option(name, value) and value != entry.default
            if is_changed and not _IRRELEVANT_OPTION.search(name):
                yield name, value
