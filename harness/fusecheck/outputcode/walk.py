"""Following a module's `call` as Python would: its calls in order, and the memory that it holds."""

import ast
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .arithmetic import evaluate
from .module import Function, OutputModule

_MAX_DEPTH, _MAX_STATEMENTS = 16, 2_000_000


@dataclass(frozen=True)
class Call:
    callee: str
    text: str
    arguments: tuple[int | None, ...]
    """For each tensor its number of elements, where the code tells."""
    numbers: tuple[int, ...]
    is_in_partition: bool = False


@dataclass
class History:
    """What happens to the GPU's memory, in order."""

    actions: list[tuple[str, int]] = field(default_factory=list)
    """`allocate` or `free` of a buffer, `drop` of an input, or a `call`, each with its number."""
    buffers: list[tuple[str, int]] = field(default_factory=list)
    """Each one's last name, and its bytes."""
    outputs: list[tuple[str, int]] = field(default_factory=list)
    """Each is the buffer that was `made` or the `input` of that number, or else `unknown`."""


@dataclass
class Walk:
    calls: list[Call] = field(default_factory=list)
    allocations: int = 0
    peak_bytes: int = 0
    at_peak: list[tuple[str, int]] = field(default_factory=list)
    """The name and the bytes of each buffer that is alive then."""
    history: History = field(default_factory=History)


class _Heap:
    def __init__(self) -> None:
        self.history = History()
        self.bytes = 0
        self.live: dict[int, tuple[str, int]] = {}
        self.at_peak: dict[int, tuple[str, int]] | None = None
        """None while the peak is now. Copied only once it has passed, since most peaks rise on."""

    def keep_peak(self) -> None:
        if self.at_peak is None:
            self.at_peak = dict(self.live)


class _Storage:
    """Counts towards the live bytes for as long as the walker has a name for it."""

    def __init__(self, size: int, heap: _Heap) -> None:
        self.size, self.heap = size, heap
        self.number: int | None = None
        """Among the history's buffers, which are those on the GPU."""
        heap.bytes += size
        heap.live[id(self)] = "", size

    def rename(self, name: str) -> None:
        if self.heap.live[id(self)][0]:
            self.heap.keep_peak()
        self.heap.live[id(self)] = name, self.size
        if self.number is not None:
            self.heap.history.buffers[self.number] = name, self.size

    def __del__(self) -> None:
        self.heap.keep_peak()
        self.heap.bytes -= self.size
        del self.heap.live[id(self)]
        if self.number is not None:
            self.heap.history.actions.append(("free", self.number))


@dataclass(eq=False)
class _Input:
    number: int
    heap: _Heap

    def __del__(self) -> None:
        self.heap.history.actions.append(("drop", self.number))


def walk(
    module: OutputModule,
    symbols: Mapping[str, int] | None = None,
    returned: Mapping[str, int] | None = None,
    inputs: int = 0,
) -> Walk:
    """`returned` has the bytes of the buffers that calls allocate for their results.

    Without `symbols`, sizes come from the example inputs at the end of the module. The history
    tells when each of so many `inputs` is let go.
    """
    walker = _Walker(module, dict(symbols or {}), returned or {})
    if symbols is None:
        for name in ("get_args", "benchmark_compiled_module"):
            walker.learn_examples(module.functions.get(name))
    given = [[_Input(number, walker.heap) for number in range(inputs)]] if inputs else []
    outputs = walker.enter(module.functions["call"], given)
    walker.walk.history, walker.heap.history = walker.heap.history, History()
    walker.walk.history.outputs = [*map(_origin, outputs)] if isinstance(outputs, list) else []
    walker.heap.keep_peak()
    walker.walk.at_peak = list((walker.heap.at_peak or {}).values())
    return walker.walk


def _origin(output: Any) -> tuple[str, int]:
    if getattr(output, "number", None) is None:
        return "unknown", 0
    return "input" if isinstance(output, _Input) else "made", output.number


class _Walker:
    def __init__(
        self, module: OutputModule, symbols: dict[str, int], returned: Mapping[str, int]
    ) -> None:
        self.module, self.symbols, self.returned = module, symbols, returned
        self.walk = Walk()
        self._scopes: list[dict[str, Any]] = []
        self._elements: dict[str, int | None] = {}
        self.heap, self._budget, self._text = _Heap(), _MAX_STATEMENTS, ""
        self._last_call = 0
        """Its place among the history's actions."""

    def learn_examples(self, function: Function | None) -> None:
        for statement in function.body if function else ():
            match statement.node:
                case ast.Assign([ast.Name(name)], ast.Constant(int(number))):
                    self.symbols[name] = number
                case ast.Assign([ast.Name(name)], ast.Call(args=[shape, *_])):
                    self._elements[name] = self._count(shape)

    def enter(self, function: Function, args: list[Any]) -> Any:
        self._scopes.append(dict(zip(function.parameters, args, strict=False)))
        result = None
        for statement in function.body:
            self._budget, self._text = self._budget - 1, statement.text
            if self._budget < 0:
                break
            if (side := statement.side) and bool(evaluate(side[0], self.symbols)) != side[1]:
                continue
            if isinstance(statement.node, ast.Return) and statement.node.value:
                result = self._value(statement.node.value)
                break
            self._run(statement.node)
        self._scopes.pop()
        return result

    def _run(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([target, *_], value):
                self._assign(target, value)
            case ast.Delete(targets):
                for target in targets:
                    self._scopes[-1].pop(getattr(target, "id", ""), None)
            case ast.Expr(value):
                self._value(value)
            case ast.If(body=body):
                for inner in body:
                    self._run(inner)

    def _assign(self, target: ast.expr, source: ast.expr) -> None:
        value = self._value(source)
        if isinstance(target, ast.Name):
            self._elements[target.id] = self._elements_of(source)
            if value is None and target.id in self.returned:
                value = self._new(self.returned[target.id])
                # The call has made it, before its arguments were freed.
                self._book(value, self._last_call)
                self._last_call += 1
            elif value is None and (number := evaluate(source, self.symbols)) is not None:
                self.symbols[target.id] = number
            is_alias = "# alias" in self._text
            if isinstance(value, _Storage) and not is_alias:  # A reused one takes the new name.
                value.rename(target.id)
        self._bind(target, value)

    def _bind(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self._scopes[-1][name] = value
            case ast.Tuple(parts) | ast.List(parts) if isinstance(value, list):
                for part, item in zip(parts, value, strict=False):
                    self._bind(part, item)

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name):
                return self._scopes[-1].get(name)
            case ast.Call():
                return self._call(node)
            case ast.Tuple(parts) | ast.List(parts):
                return [self._value(part) for part in parts]
            case ast.Subscript(whole, ast.Constant(int(at))):
                items = self._value(whole)
                return items[at] if isinstance(items, list) and at < len(items) else None
        return None

    def _call(self, call: ast.Call) -> Any:
        name = _callee(call.func)
        if name.startswith("empty_strided"):
            self.walk.allocations += 1
            storage = self._new(self._allocated_bytes(call))
            if "cpu" not in name:
                self._book(storage, len(self.heap.history.actions))
            return storage
        if name in ("reinterpret_tensor", "alloc_from_pool", "copy_if_misaligned") and call.args:
            return self._value(call.args[0])
        if name.startswith("assert_"):
            match call.args:
                case [ast.Name(tensor), ast.Tuple() as shape, *_]:
                    self._elements[tensor] = self._count(shape)
            return None
        if name.endswith(".clear") and isinstance(call.func, ast.Attribute):
            if isinstance(items := self._value(call.func.value), list):
                items.clear()
            return None
        function = self.module.functions.get(name.replace("self.partitions.", "partition_"))
        if function and len(self._scopes) < _MAX_DEPTH:
            return self.enter(function, [self._value(arg) for arg in call.args])
        numbers = (evaluate(arg, self.symbols) for arg in call.args)
        elements = tuple(map(self._elements_of, call.args))
        self._last_call = len(self.heap.history.actions)
        self.heap.history.actions.append(("call", len(self.walk.calls)))
        known = tuple(n for n in numbers if n is not None)
        self.walk.calls.append(Call(name, self._text, elements, known, len(self._scopes) > 1))
        return None

    def _elements_of(self, node: ast.expr) -> int | None:
        match node:
            case ast.Name(name):
                return self._elements.get(name)
            case ast.Call(ast.Name("reinterpret_tensor"), [_, shape, *_]):
                return self._count(shape)
            case ast.Call(ast.Name("copy_if_misaligned"), [tensor]):
                return self._elements_of(tensor)
            case ast.Call(ast.Name(name), [shape, *_]) if name.startswith("empty_strided"):
                return self._count(shape)
        return None

    def _count(self, shape: ast.expr) -> int | None:
        sizes = [evaluate(size, self.symbols) for size in getattr(shape, "elts", [shape])]
        return None if None in sizes else math.prod(size or 0 for size in sizes)

    def _allocated_bytes(self, call: ast.Call) -> int:
        match call.args:
            case [ast.Tuple(shape), ast.Tuple(strides), *rest]:
                sizes = [evaluate(size, self.symbols) or 0 for size in shape]
                steps = [evaluate(stride, self.symbols) or 0 for stride in strides]
                dtypes = [*rest, *(word.value for word in call.keywords if word.arg == "dtype")]
                span = 1 + sum((size - 1) * step for size, step in zip(sizes, steps, strict=False))
                return 0 if 0 in sizes or not dtypes else span * item_size(_callee(dtypes[0]))
        return 0

    def _book(self, storage: _Storage, place: int) -> None:
        storage.number = len(self.heap.history.buffers)
        self.heap.history.buffers.append(("", storage.size))
        self.heap.history.actions.insert(place, ("allocate", storage.number))

    def _new(self, size: int) -> _Storage:
        storage = _Storage(size, self.heap)
        if self.heap.bytes > self.walk.peak_bytes:
            self.walk.peak_bytes, self.heap.at_peak = self.heap.bytes, None
        return storage


def _callee(node: ast.expr) -> str:
    """`a.b[0].c(x).d` -> `a.b.0.c.d`."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(owner, name) | ast.Subscript(owner, ast.Constant(int(name))):
            return f"{_callee(owner)}.{name}"
        case ast.Subscript(owner) | ast.Call(owner):
            return _callee(owner)
    return ""


def item_size(dtype: str) -> int:
    """`torch.bfloat16` or Triton's `fp8e4nv`: the first number in a dtype's name is its bits."""
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1
