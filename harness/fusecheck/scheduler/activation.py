"""Turning fixes on and off, so that code compiled under one scheduler never serves another."""

import functools
import hashlib
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from . import releases
from .patches import Patches
from .registry import Fix, choose

Fixes = tuple[Fix, ...]


class _Switch:
    """Keeps torch patched for the latest request that is still open, whichever thread made it."""

    def __init__(self) -> None:
        self.current: Fixes = ()
        self._requests: dict[object, Fixes] = {}
        self._patches = Patches()
        self._lock = threading.RLock()

    @contextmanager
    def to(self, fixes: Fixes) -> Iterator[None]:
        request = object()
        try:
            with self._lock:
                self._requests[request] = fixes
                self._update()
            yield
        finally:
            with self._lock:
                del self._requests[request]
                self._update()

    def _update(self) -> None:
        wanted = next(reversed(self._requests.values()), ())
        if wanted == self.current:
            return
        self._patches.close()
        self.current = wanted
        if wanted:
            _separate_disk_caches(self._patches, wanted)
            _bind_compilers(self._patches, wanted)
        for fix in wanted:
            self._patches.enter_context(_installed(fix))


switch = _Switch()


@contextmanager
def fixed_scheduler(fixes: str | Iterable[str] | None = None) -> Iterator[None]:
    """Have Inductor compile with fusecheck's fixes, in all threads, until the block ends.

    `fixes` chooses by name or by purpose (`correctness`, `memory`, `speed`); the default is all.
    """
    import torch

    chosen = choose(fixes)
    releases.warn_if_unsupported(torch.__version__)
    _guard_compiled_frames()
    with switch.to(chosen):
        try:
            yield
        finally:
            _guard_compiled_frames()


def _installed(fix: Fix) -> Patches:
    patches = Patches()
    try:
        fix.install(patches)
    except (ImportError, AttributeError) as error:
        patches.close()
        message = f"fusecheck's fix {fix.name} is off: this torch lacks its hook ({error})"
        warnings.warn(message, stacklevel=2)
    return patches


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _separate_disk_caches(patches: Patches, fixes: Fixes) -> None:
    """Inductor and AOTAutograd both pickle this object into their local and remote cache keys."""
    from torch._inductor.codecache import FxGraphHashDetails

    def with_fixes(stock: Callable[..., None], details: Any, *args: Any, **kwargs: Any) -> None:
        stock(details, *args, **kwargs)
        details.fusecheck = (_source_digest(), [fix.name for fix in fixes])

    patches.wrap(FxGraphHashDetails, "__init__", with_fixes)


def _bind_compilers(patches: Patches, fixes: Fixes) -> None:
    """A backward is compiled lazily but cached with its forward, so it gets the forward's fixes."""
    from torch._inductor.compile_fx import SerializableAOTDispatchCompiler

    def bind(stock: Callable[..., None], compiler: Any, *args: Any, **kwargs: Any) -> None:
        stock(compiler, *args, **kwargs)
        unbound = compiler.compiler_fn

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


def _guard_compiled_frames() -> None:
    """Tie the frames that Dynamo has compiled since the last switch to the current scheduler."""
    from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
    from torch._dynamo.convert_frame import input_codes

    fixes = switch.current
    description = f"the scheduler is {'fixed' if fixes else 'stock'} (fusecheck)"
    for code in filter(None, (reference() for reference in input_codes.seen)):
        for entry in _debug_get_cache_entry_list(code):
            manager = entry.guard_manager
            if manager.root is not None and not hasattr(manager, "fusecheck_guarded"):
                manager.fusecheck_guarded = True
                releases.add_guard(entry, lambda _: switch.current == fixes, description)
