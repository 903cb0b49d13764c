"""Turning fixes on and off, for one thread or for all.

While any thread asks for a fix, torch is patched for all fixes. Each patch first asks whether its
fix is on for the thread that has reached it.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from . import caches, releases
from .patches import Gated, Patches
from .registry import FIXES, Fixes, choose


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
        """None if this thread was not told anything."""
        request = self._request()
        return request.fixes if request else None

    @property
    def current(self) -> Fixes:
        return self.requested or ()

    def _request(self) -> _Request | None:
        latest = self._own.requests[-1:] or self._shared[-1:]
        return latest[0] if latest else None

    def _is_on(self, name: str) -> bool:
        request = self._request()
        return request is not None and name in request.names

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
        self._missing.clear()
        with Patches() as patches:
            caches.separate(patches.enter_context(Gated(lambda: bool(self.current))), self.key)
            _bind_compilers(patches)
            for fix in FIXES:
                own = patches.enter_context(Gated(functools.partial(self._is_on, fix.name)))
                try:
                    fix.install(own)
                except (ImportError, AttributeError) as error:
                    own.close()
                    self._missing[fix.name] = error
            self._patches = patches.pop_all()

    def key(self) -> str:
        """What this thread's fixes add to a cache key."""
        request = self._request()
        return request.key if request else ""


switch = _Switch()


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

    releases.warn_if_unsupported(torch.__version__)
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
