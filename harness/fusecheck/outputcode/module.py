"""The kernels that a module of output code defines, and the steps that its `call` takes."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .arithmetic import evaluate

_MAX_DEPTH = 16


@dataclass(eq=False)
class Storage:
    bytes: int


@dataclass
class Walk:
    """What happens when `call` runs, with partitions and subgraphs followed."""

    calls: list[ast.Call] = field(default_factory=list)
    allocations: int = 0
    peak_bytes: int = 0


class OutputModule:
    def __init__(self, code: str) -> None:
        self.lines = code.splitlines()
        self.kernels: dict[str, str] = {}
        self.functions: dict[str, ast.FunctionDef] = {}
        for statement in ast.parse(code).body:
            self._define(statement)

    def _define(self, statement: ast.stmt) -> None:
        match statement:
            case ast.ClassDef(body=body):
                for member in body:
                    self._define(member)
            case ast.FunctionDef(name):
                self.functions[name] = statement
            case ast.Assign(
                [ast.Name(name)], ast.Call(ast.Attribute(ast.Name("async_compile"))) as c
            ):
                texts = [arg.value for arg in c.args if isinstance(arg, ast.Constant)]
                self.kernels[name] = str(texts[-1]) if texts else self._choices(c)

    def _choices(self, multi_kernel: ast.Call) -> str:
        names = (node.id for node in ast.walk(multi_kernel) if isinstance(node, ast.Name))
        return "\n".join(self.kernels[name] for name in names if name in self.kernels)

    def line_of(self, node: ast.expr) -> str:
        return "\n".join(self.lines[node.lineno - 1 : node.end_lineno]).strip()

    def walk(self, symbols: Mapping[str, int], returned: Mapping[str, int]) -> Walk:
        """`returned` has the bytes of the buffers that calls allocate for their results."""
        walker = _Walker(self, symbols, returned)
        if "call" in self.functions:
            walker.enter(self.functions["call"], [])
        return walker.walk


class _Walker:
    """Follows names as Python would, so that a storage lives while any name refers to it."""

    def __init__(
        self, module: OutputModule, symbols: Mapping[str, int], returned: Mapping[str, int]
    ) -> None:
        self.module, self.symbols, self.returned = module, dict(symbols), returned
        self.scopes: list[dict[str, Any]] = []
        self.walk = Walk()

    def enter(self, function: ast.FunctionDef, args: list[Any]) -> Any:
        names = [arg.arg for arg in function.args.args if arg.arg != "self"]
        self.scopes.append(dict(zip(names, args, strict=False)))
        result = self._block(function.body)
        self.scopes.pop()
        return result

    def _block(self, body: list[ast.stmt]) -> Any:
        for statement in body:
            match statement:
                case ast.Assign([target, *_], value):
                    self._assign(target, value)
                case ast.Delete(targets):
                    for target in targets:
                        self.scopes[-1].pop(getattr(target, "id", ""), None)
                case ast.Expr(value):
                    self._value(value)
                case ast.Return(ast.expr() as value):
                    return self._value(value)
                case ast.With(body=inner) | ast.While(body=inner) | ast.Try(body=inner):
                    if (result := self._block(inner)) is not None:
                        return result
                case ast.If(body=inner, orelse=other):
                    self._block(inner)
                    self._block(other)
        return None

    def _assign(self, target: ast.expr, source: ast.expr) -> None:
        value = self._value(source)
        if isinstance(target, ast.Name):
            if target.id in self.returned and value is None:
                value = self._new(self.returned[target.id])
            elif (number := evaluate(source, self.symbols)) is not None:
                self.symbols[target.id] = number
        self._bind(target, value)

    def _bind(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.scopes[-1][name] = value
            case ast.Tuple(parts) | ast.List(parts) if isinstance(value, list):
                for part, item in zip(parts, value, strict=False):
                    self._bind(part, item)

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name):
                return self.scopes[-1].get(name)
            case ast.Tuple(parts) | ast.List(parts):
                return [self._value(part) for part in parts]
            case ast.Subscript(whole, ast.Constant(int(at))):
                items = self._value(whole)
                return items[at] if isinstance(items, list) and at < len(items) else None
            case ast.Call():
                return self._call(node)
        return None

    def _call(self, call: ast.Call) -> Any:
        name = callee(call)
        if name.startswith("empty_strided"):
            self.walk.allocations += 1
            return self._new(self._allocated_bytes(call))
        if name in ("reinterpret_tensor", "alloc_from_pool") and call.args:
            return self._value(call.args[0])
        if name.endswith(".clear") and isinstance(call.func, ast.Attribute):
            if isinstance(items := self._value(call.func.value), list):
                items.clear()
            return None
        args = [self._value(arg) for arg in call.args]
        name = name.replace("self.partitions[", "partition_").removesuffix("]")
        if name in self.module.functions and len(self.scopes) < _MAX_DEPTH:
            return self.enter(self.module.functions[name], args)
        self.walk.calls.append(call)
        return None

    def _allocated_bytes(self, call: ast.Call) -> int:
        match call.args:
            case [ast.Tuple(shape), ast.Tuple(strides), *rest]:
                sizes = [evaluate(size, self.symbols) or 0 for size in shape]
                steps = [evaluate(stride, self.symbols) or 0 for stride in strides]
                dtypes = [*rest, *(word.value for word in call.keywords if word.arg == "dtype")]
                span = 1 + sum((size - 1) * step for size, step in zip(sizes, steps, strict=False))
                return 0 if 0 in sizes or not dtypes else span * item_size(ast.unparse(dtypes[0]))
        return 0

    def _new(self, size: int) -> Storage:
        live = {storage for scope in self.scopes for storage in _storages(list(scope.values()))}
        self.walk.peak_bytes = max(self.walk.peak_bytes, size + sum(held.bytes for held in live))
        return Storage(size)


def _storages(value: Any) -> Iterator[Storage]:
    if isinstance(value, Storage):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _storages(item)


def callee(call: ast.Call) -> str:
    return ast.unparse(call.func)


def item_size(dtype: str) -> int:
    """`torch.bfloat16` -> 2. A dtype's name holds its width in bits, or it is one byte wide."""
    digits = "".join(filter(str.isdigit, dtype.split("_")[0]))
    return max(1, int(digits or 8) // 8)
