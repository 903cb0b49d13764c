"""What a workload receives and returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..common.errors import UsageError, suggest

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

Workload = Callable[..., Any]


@dataclass(frozen=True)
class Env:
    """Where a workload runs."""

    device: torch.device
    rank: int
    world_size: int
    group: ProcessGroup
    mesh: DeviceMesh


@dataclass(frozen=True)
class Case:
    """What a workload returns when `(fn, args)` is not enough."""

    fn: Callable[..., Any]
    args: Sequence[Any]
    calls: Sequence[Sequence[Any]] = field(default=(), kw_only=True)
    """Arguments of further calls, such as other token counts."""
    warm_up: Sequence[Sequence[Any]] = field(default=(), kw_only=True)
    """Arguments of calls that come first. They compile, but do not count as a step."""
    compile: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """Keyword arguments of `torch.compile`."""
    dynamo: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """Options of `torch._dynamo.config`."""
    reference: Callable[..., Any] | None = field(default=None, kw_only=True)
    """Run eagerly in place of `fn` to get the right results."""
    tolerance: float | None = field(default=None, kw_only=True)
    """The relative error allowed in every result, in place of the checks for each dtype."""
    passes: Sequence[Callable[[Any], object]] = field(default=(), kw_only=True)
    """Each rewrites the `torch.fx.Graph` of ATen ops in place, after Inductor's own patterns."""

    @property
    def all_calls(self) -> list[Sequence[Any]]:
        return [*self.warm_up, self.args, *self.calls]


def size_parameters(workload: Workload, params: Mapping[str, Any]) -> dict[str, int]:
    """The parameters that may be sizes, defaults included. Of a list, the first call's."""
    declared = inspect.signature(workload).parameters
    values = {**{name: parameter.default for name, parameter in declared.items()}, **params}
    firsts = {k: v[0] if isinstance(v, list | tuple) and v else v for k, v in values.items()}
    return {name: value for name, value in firsts.items() if type(value) is int}


def build(workload: Workload, name: str, env: Env, params: Mapping[str, Any]) -> Case:
    signature = inspect.signature(workload)
    try:
        signature.bind(env, **params)
    except TypeError as error:
        known = list(signature.parameters)[1:]
        unknown = next((key for key in params if key not in known), None)
        if unknown is None:
            raise UsageError(f"cannot call {name}(env, ...): {error}") from None
        raise UsageError(f"{name} has no parameter {unknown!r}{suggest(unknown, known)}") from None
    match workload(env, **params):
        case Case() as case:
            return case
        case (fn, tuple() | list() as args) if callable(fn):
            return Case(fn, args)
        case (fn, args) if callable(fn):
            raise UsageError(f"{name} must return its args as a tuple, not {type(args).__name__}")
        case other:
            kind = type(other).__name__
            raise UsageError(f"{name} must return (fn, args) or a fusecheck.Case, not {kind}")
