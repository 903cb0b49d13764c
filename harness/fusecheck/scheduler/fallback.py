"""Stock behind everything: a graph on which a fix fails is compiled again without that fix."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch.fx import GraphModule

from . import failures
from .failures import Attempt, FixFailed
from .registry import PURPOSES, Fixes

Switch = Callable[[Fixes], AbstractContextManager[None]]
_FAILURES = "fusecheck_failures"


def compile_graph(
    compile_once: Callable[[], Any], module: GraphModule, fixes: Fixes, only: Switch
) -> Any:
    """Compile a graph, and compile it again without each fix that fails.

    `compile_once` changes `module`, and uses the fixes that `only` has switched on.
    """
    untouched = _Snapshot(module)
    dropped: dict[tuple[str, ...], Exception] = {}
    suspects: Iterator[tuple[str, ...]] | None = None
    guess: dict[tuple[str, ...], Exception] = {}
    while True:
        off = failures.failed_in_this_frame().union(*dropped, *guess)
        on = tuple(fix for fix in fixes if fix.name not in off)
        with only(on), failures.attempting() as attempt:
            result, error = _outcome(compile_once)
        if attempt.failed:
            dropped |= attempt.failed
        elif error is None:
            break
        elif not on:
            raise error  # No fix is on, so the error is stock's own.
        else:  # A fix may have made something on which a later stage of stock's fails.
            suspects = suspects or _suspects(on, attempt)
            guess = {next(suspects): next(iter(guess.values()), error)}
        untouched.restore()
    for names, cause in (dropped | guess).items():
        failures.report(names, reason := failures.reason_of(cause), cause)
        vars(result).setdefault(_FAILURES, {})[names] = reason
    failures.graphs_changed.update(fix.name for fix in on if attempt.fired[fix.name])
    return result


def report_again(stock: Callable[..., Any], compiled: Any, *args: Any, **kwargs: Any) -> Any:
    """Report the failures of a cached graph again, since it still lacks those fixes."""
    for names, reason in getattr(compiled, _FAILURES, {}).items():
        failures.report(names, reason)
    return stock(compiled, *args, **kwargs)


def _outcome(compile_once: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return compile_once(), None
    except (RestartAnalysis, SkipFrame, FixFailed):
        raise
    except Exception as error:
        return None, error


def _suspects(fixes: Fixes, attempt: Attempt) -> Iterator[tuple[str, ...]]:
    """The sets of fixes to turn off in turn: each that has acted, and then whole purposes.

    The fixes for correctness go last.
    """
    ordered = sorted(fixes, key=lambda fix: -PURPOSES.index(fix.purpose))
    for at in reversed(range(len(PURPOSES))):
        group = [fix for fix in ordered if PURPOSES.index(fix.purpose) >= at]
        acted = [fix for fix in group if attempt.fired[fix.name]]
        yield from ((fix.name,) for fix in acted if fix.purpose == PURPOSES[at])
        if len(acted) > 1:
            yield tuple(fix.name for fix in acted)
        if group:
            yield tuple(fix.name for fix in group)


class _Snapshot:
    """A copy of a module's graphs. Copying the module itself would copy its constants too."""

    def __init__(self, module: GraphModule) -> None:
        self._parts = [
            (part, copy.deepcopy(part.graph), dict(part._modules), dict(part.meta))
            for part in module.modules()
            if isinstance(part, GraphModule)
        ]

    def restore(self) -> None:
        for part, graph, children, meta in self._parts:
            part._modules.update(children)
            part.meta, part.graph = dict(meta), copy.deepcopy(graph)
