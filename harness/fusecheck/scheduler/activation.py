"""Turning fixes on and off, for one thread or for all.

While any thread asks for a fix, each stage of the pipeline has its wrapper. The wrapper runs the
passes of the fixes that are on for the calling thread.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from ..common.patches import Gated, Patches
from ..common.releases import warn_if_unsupported
from . import caches
from .passes import Stage
from .pipeline import STAGES
from .registry import FIXES, Fix, Fixes, choose


@dataclass(eq=False)
class _Request:
    fixes: Fixes

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset(fix.name for fix in self.fixes)

    @functools.cached_property
    def key(self) -> str:
        return caches.key_of(self.fixes)


class _Own(threading.local):
    def __init__(self) -> None:
        self.requests: list[_Request] = []


class _Switch:
    """A thread follows its own latest request, or else the latest that is for all threads."""

    def __init__(self) -> None:
        self._own, self._shared = _Own(), list[_Request]()
        self._open = 0
        self._patches = Patches()
        self._missing: dict[str, Exception] = {}
        self._lock = threading.RLock()

    @property
    def requested(self) -> Fixes | None:
        """The fixes that were requested for this thread, or None if no request applies to it."""
        request = self._request()
        return request.fixes if request else None

    @property
    def current(self) -> Fixes:
        return self.requested or ()

    def _request(self) -> _Request | None:
        latest = self._own.requests[-1:] or self._shared[-1:]
        return latest[0] if latest else None

    @contextmanager
    def to(self, fixes: Fixes, *, here: bool = True, everywhere: bool = False) -> Iterator[None]:
        request = _Request(fixes)
        with ExitStack() as stack:
            if fixes:
                stack.enter_context(self._installed())
            for fix in fixes:
                if error := self._missing.get(fix.name):
                    message = (
                        f"fusecheck's fix {fix.name} is off: this torch lacks its hook ({error})"
                    )
                    warnings.warn(message, stacklevel=2)
            for requests in [self._own.requests] * here + [self._shared] * everywhere:
                requests.append(request)
                stack.callback(requests.remove, request)
            yield

    @contextmanager
    def _installed(self) -> Iterator[None]:
        with self._lock:
            if not self._open:
                self._install()
            self._open += 1
        try:
            yield
        finally:
            with self._lock:
                self._open -= 1
                if not self._open:
                    self._patches.close()

    def _install(self) -> None:
        from torch._inductor import compile_fx, output_code

        from .fallback import report_again

        self._missing = _missing_hooks()
        with Patches() as patches:
            caches.separate(patches.enter_context(Gated(lambda: bool(self.current))), self.key)
            _bind_compilers(patches)
            patches.wrap(compile_fx, "fx_codegen_and_compile", self._with_fallback)
            patches.wrap(output_code.CompiledFxGraph, "after_deserialization", report_again)
            for stage in STAGES:
                if any(name not in self._missing for x in stage.passes for name in x.fixes):
                    patches.wrap(*stage.find_hook(), self._wrapper_of(stage))
            self._patches = patches.pop_all()

    def _wrapper_of(self, stage: Stage) -> Callable[..., Any]:
        chains: dict[frozenset[str], Callable[..., Any]] = {}

        def run(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if (request := self._request()) is None:
                return stock(*args, **kwargs)
            if (chain := chains.get(request.names)) is None:
                chain = stage.chain(stock, request.names.difference(self._missing))
                chains[request.names] = chain
            return chain(*args, **kwargs)

        return run

    def _with_fallback(self, stock: Callable[..., Any], module: Any, *args: Any, **kw: Any) -> Any:
        from .fallback import compile_graph

        compile_once = functools.partial(stock, module, *args, **kw)
        if not self.current:
            return compile_once()
        return compile_graph(compile_once, module, self.current, self._only)

    @contextmanager
    def _only(self, fixes: Fixes) -> Iterator[None]:
        self._own.requests.append(_Request(fixes))
        try:
            yield
        finally:
            self._own.requests.pop()

    def key(self) -> str:
        """What this thread's fixes add to a cache key."""
        request = self._request()
        return request.key if request else ""


switch = _Switch()


def _missing_hooks() -> dict[str, Exception]:
    """The fixes that this release needs but that have a pass which cannot be installed."""
    missing: dict[str, Exception] = {}
    for stage in STAGES:
        for each in (x for x in stage.passes if x.fixes):
            try:
                stage.find_hook()
                each.load()
            except Exception as error:
                missing |= dict.fromkeys(each.fixes, error)
    return missing


def statuses() -> list[tuple[Fix, str]]:
    """Each fix with its status on this torch: `active`, `not needed` or `hook missing`."""
    found = {fix.name: "active" if fix.is_needed() else "not needed" for fix in FIXES}
    found |= dict.fromkeys(_missing_hooks(), "hook missing")
    return [(fix, found[fix.name]) for fix in FIXES]


@contextmanager
def fixed_scheduler(fixes: str | Iterable[str] | None = None) -> Iterator[None]:
    """Have Inductor compile with fusecheck's fixes until the block ends.

    A block on the main thread holds for all threads, and any other for its own thread.
    `fixes` chooses by name or by purpose (`correctness`, `memory`, `speed`); the default is all.
    """
    is_main = threading.current_thread() is threading.main_thread()
    with turned_on(choose(fixes), here=True, everywhere=is_main):
        yield


@contextmanager
def turned_on(fixes: Fixes, *, here: bool, everywhere: bool) -> Iterator[None]:
    import torch

    from . import frames, precompile

    warn_if_unsupported(torch.__version__)
    precompile.separate_cache_entries(switch.key)
    with frames.guarded_by(switch.key), switch.to(fixes, here=here, everywhere=everywhere):
        yield


def _bind_compilers(patches: Patches) -> None:
    """A backward is compiled lazily but cached with its forward, so it gets the forward's fixes."""
    from torch._inductor.compile_fx import SerializableAOTDispatchCompiler

    def bind(stock: Callable[..., None], compiler: Any, *args: Any, **kwargs: Any) -> None:
        stock(compiler, *args, **kwargs)
        unbound, fixes = compiler.compiler_fn, switch.current

        @functools.wraps(unbound)
        def bound(*args: Any, **kwargs: Any) -> Any:
            with switch.to(fixes):
                return unbound(*args, **kwargs)

        compiler.compiler_fn = bound
        compiler.fusecheck_bound = True

    def call(stock: Callable[..., Any], compiler: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(compiler, "fusecheck_bound"):
            return stock(compiler, *args, **kwargs)
        with switch.to(()):
            return stock(compiler, *args, **kwargs)

    patches.wrap(SerializableAOTDispatchCompiler, "__init__", bind)
    patches.wrap(SerializableAOTDispatchCompiler, "__call__", call)
