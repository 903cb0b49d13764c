"""The kinds of pass, and how a stage's passes become the one wrapper of its function."""

import importlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from ..common.releases import Release, running
from . import failures
from .registry import BY_NAME

Function = Callable[..., Any]
Kind = Literal["before", "around", "after", "instead"]


@dataclass(frozen=True)
class Pass:
    """A pass takes as many of the stage's arguments as it declares, unless it is `around`.

    `before`: `function(*arguments)` runs first.
    `around`: `function(stock, *arguments)` gives the result, and calls `stock` if it wants to.
    `after`: `function(result, *arguments)` gives the result.
    `instead`: a lowering, as `lowerings/table.py` describes it.
    """

    kind: Kind
    path: str
    of: tuple[str, ...] = ()
    """For a function outside any fix's module, the fixes that need it."""
    first: Release | None = None
    last: Release | None = None

    @property
    def fixes(self) -> tuple[str, ...]:
        """The fixes that need this pass on the running release."""
        release = running()
        if not (self.first or release) <= release <= (self.last or release):
            return ()
        names = self.of or (self.path.partition(".")[0],)
        return tuple(name for name in names if BY_NAME[name].is_needed())

    def load(self) -> Function:
        module, _, name = self.path.rpartition(".")
        module = f"{__package__}.{module}" if self.of else BY_NAME[module].module
        function: Function = getattr(importlib.import_module(module), name)
        return function


before, around = partial(Pass, "before"), partial(Pass, "around")
after, instead = partial(Pass, "after"), partial(Pass, "instead")


class Stage:
    def __init__(self, hook: str, *passes: Pass) -> None:
        """`hook` is `module:function` or `module:Class.method`."""
        self.hook, self.passes = hook, passes

    def find_hook(self) -> tuple[object, str]:
        """The hook's owner and name. Raises ImportError or AttributeError if torch lacks it."""
        module, _, path = self.hook.partition(":")
        kind, _, name = path.rpartition(".")
        owner = importlib.import_module(module)
        owner = getattr(owner, kind) if kind else owner
        inspect.getattr_static(owner, name)
        return owner, name

    def chain(self, stock: Function, names: frozenset[str]) -> Function:
        """`stock`, with the passes of the fixes that have these names."""
        passes = [x for x in self.passes if not names.isdisjoint(x.fixes)]
        if not passes:
            return stock
        call = self._marking_errors(stock, stock)
        for each in (x for x in passes if x.kind == "after"):
            call = self._guarded(_after(each.load(), call), each, names, call)
        if lowerings := [x for x in passes if x.kind == "instead"]:
            call = self._with_lowerings(call, lowerings, names)
        for each in (x for x in reversed(passes) if x.kind in ("before", "around")):
            inner = self._marking_errors(call, stock)
            wrapped = (_before if each.kind == "before" else partial)(each.load(), inner)
            call = self._guarded(wrapped, each, names, inner)
        return call

    def _with_lowerings(
        self, stock: Function, passes: Sequence[Pass], names: frozenset[str]
    ) -> Function:
        from .lowerings.table import dispatching

        declines = lambda *args, **kwargs: None  # noqa: E731
        loaded = [(x.load(), x) for x in passes]
        guarded = [(lower.ops, self._guarded(lower, x, names, declines)) for lower, x in loaded]  # type: ignore[attr-defined]
        return dispatching(stock, guarded)

    def _marking_errors(self, call: Function, stock: Function) -> Function:
        """Mark the errors of `call`, so that the pass around it is not blamed for them."""

        def marking(*args: Any, **kwargs: Any) -> Any:
            try:
                return call(*args, **kwargs)
            except Exception as error:
                vars(error)["fusecheck_stage"] = self
                raise

        marking.__wrapped__ = stock  # type: ignore[attr-defined]
        return marking

    def _guarded(
        self, call: Function, each: Pass, names: frozenset[str], without: Function
    ) -> Function:
        owners = [name for name in each.fixes if name in names]

        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return call(*args, **kwargs)
            except Exception as error:
                is_passing = vars(error).get("fusecheck_stage") is self
                if is_passing or not failures.can_go_on(owners, error):
                    raise
            return without(*args, **kwargs)

        return guarded


def _taken_by(function: Function) -> int | None:
    """How many leading arguments `function` declares, or None if it takes all."""
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    return None if any(x.kind == x.VAR_POSITIONAL for x in parameters) else len(parameters)


def _before(function: Function, stock: Function) -> Function:
    count = _taken_by(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        function(*args[:count])
        return stock(*args, **kwargs)

    return call


def _after(function: Function, stock: Function) -> Function:
    if (count := _taken_by(function)) is None:
        return lambda *args, **kwargs: function(stock(*args, **kwargs), *args, **kwargs)
    return lambda *args, **kwargs: function(stock(*args, **kwargs), *args[: count - 1])
