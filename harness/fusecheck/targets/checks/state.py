"""The tensors that a function can reach, and putting them back so that it can run again."""

import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from ...workload import Case

_OPAQUE = (type, types.ModuleType, str, bytes)
_MODULE_STATE = ("_parameters", "_buffers", "_modules")


class State:
    """Everything reachable from a case: through containers, objects, closures, globals."""

    def __init__(self, case: Case) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._cells: list[tuple[types.CellType, Any]] = []
        self._seen: dict[int, Any] = {}
        self._visit("args", case.args)
        self._visit("calls", case.calls)
        self._visit("warm_up", case.warm_up)
        self._visit("fn", case.fn)
        self._visit("reference", case.reference)
        self._values = {name: local(tensor).clone() for name, tensor in self.tensors.items()}
        self._grads = {
            name: None if tensor.grad is None else tensor.grad.clone()
            for name, tensor in self.tensors.items()
            if tensor.is_leaf and tensor.requires_grad
        }

    def mutated(self) -> dict[str, torch.Tensor]:
        now = {name: local(tensor) for name, tensor in self.tensors.items()}
        return {name: now[name].clone() for name in now if not _same(now[name], self._values[name])}

    def sharing_memory_with(self, value: Any) -> str | None:
        if (
            not isinstance(value, torch.Tensor)
            or value.layout != torch.strided
            or not value.numel()
        ):
            return None
        memory = _memory(value)
        return next((name for name, x in self.tensors.items() if _memory(x) == memory), None)

    def original(self, name: str) -> torch.Tensor:
        return self._values[name]

    def restore(self) -> None:
        for name in self.mutated():
            _write(local(self.tensors[name]).data, self._values[name])
        for name, grad in self._grads.items():
            self.tensors[name].grad = None if grad is None else grad.clone()
        for container, contents in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for cell, contents in self._cells:
            cell.cell_contents = contents

    def _visit(self, root: str, value: Any) -> None:
        stack = [(root, value)]
        while stack:
            name, value = stack.pop()
            if id(value) in self._seen or isinstance(value, _OPAQUE):
                continue
            self._seen[id(value)] = value
            if isinstance(value, torch.Tensor):
                if value.layout == torch.strided and not value.is_meta:
                    self.tensors[name + "'" * (name in self.tensors)] = value
            else:
                stack += reversed(list(self._parts(name, value)))

    def _parts(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if type(value) in (list, dict):
            self._containers.append((value, value.copy()))
        if isinstance(value, list | tuple):
            yield from ((f"{name}[{i}]", item) for i, item in enumerate(value))
        elif isinstance(value, dict):
            yield from ((f"{name}[{key!r}]", item) for key, item in value.items())
        elif isinstance(value, types.MethodType):
            yield from ((name, value.__self__), (name, value.__func__))
        elif isinstance(value, functools.partial):
            yield from ((name, part) for part in (value.func, value.args, value.keywords))
        elif isinstance(value, types.FunctionType):
            yield from self._captured(value)
        elif isinstance(value, torch.nn.Module):
            attributes = {k: v for k, v in vars(value).items() if "_hook" not in k}
            self._containers.append((vars(value), dict(vars(value))))
            for table in map(attributes.pop, _MODULE_STATE):
                self._parts_of_module(table, attributes)
            yield from ((f"{name}.{key}", item) for key, item in attributes.items())
        elif _holds_users_state(value):
            self._containers.append((vars(value), dict(vars(value))))
            yield from ((f"{name}.{key}", item) for key, item in vars(value).items())

    def _parts_of_module(self, table: Any, attributes: dict[str, Any]) -> None:
        if isinstance(table, dict):
            self._containers.append((table, table.copy()))
        attributes.update(table.items())

    def _captured(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                self._cells.append((cell, cell.cell_contents))
            except ValueError:  # Not assigned yet.
                continue
            yield name, cell.cell_contents
        if not _is_infrastructure(function.__module__):
            yield "defaults", function.__defaults__
            scope = function.__globals__
            yield from ((name, scope[name]) for name in code.co_names if name in scope)


def _is_infrastructure(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return (
        package in ("torch", "triton", "fusecheck", "_pytest") or package in sys.stdlib_module_names
    )


def _holds_users_state(value: Any) -> bool:
    if not isinstance(getattr(value, "__dict__", None), dict):
        return False
    plain = isinstance(value, types.SimpleNamespace)
    return plain or not _is_infrastructure(type(value).__module__)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor, as a plain tensor outside autograd."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return (tensor.wait() if hasattr(tensor, "trigger_wait") else tensor).detach()


def _memory(tensor: torch.Tensor) -> int:
    return int(local(tensor).untyped_storage()._cdata)


def _same(left: torch.Tensor, right: torch.Tensor) -> bool:
    if left.shape != right.shape:
        return False
    # As bytes, so that NaN equals itself and every dtype can be compared.
    left, right = (x.resolve_conj().reshape(-1).contiguous() for x in (left, right))
    return left.numel() == 0 or torch.equal(*(_bytes(x) for x in (left, right)))


def _bytes(flat: torch.Tensor) -> torch.Tensor:
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _write(target: torch.Tensor, values: torch.Tensor) -> None:
    once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in target.stride())
    with torch.inference_mode(target.is_inference()):
        target[once].copy_(values[once])
