"""Guarding Dynamo's compiled frames, so that each runs only under the scheduler that made it."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch._C._dynamo import eval_frame
from torch._dynamo import config
from torch._dynamo.convert_frame import input_codes
from torch._dynamo.guards import CheckFunctionManager

from ..common.patches import Patches
from .compat import releases

_lock, _patches, _blocks = threading.Lock(), Patches(), list[object]()


@contextmanager
def guarded_by(key: Callable[[], str]) -> Iterator[None]:
    """Guard each compiled frame on `key()`, which identifies the calling thread's scheduler."""

    def guard_new(stock: Callable[..., None], guards: Any, *args: Any, **kwargs: Any) -> None:
        stock(guards, *args, **kwargs)
        _add_guard(guards, key(), key)

    with _lock:
        if not _blocks:
            for entry in _entries():
                _add_guard(entry, "", key)
            _patches.wrap(CheckFunctionManager, "__init__", guard_new)
        _blocks.append(guard_new)
    try:
        yield
    finally:
        with _lock:
            _blocks.remove(guard_new)
            if not _blocks:
                _patches.close()


def _entries() -> Iterator[Any]:
    for code in filter(None, (reference() for reference in input_codes.seen)):
        yield from eval_frame._debug_get_cache_entry_list(code)
    if getattr(config, "caching_precompile", False):
        from torch._dynamo.package import CompilePackage

        # Frames that were loaded from disk are listed nowhere else.
        for package in (x for x in gc.get_objects() if type(x) is CompilePackage):
            for code in package._codes:
                yield from eval_frame._debug_get_precompile_entries(code)


def _add_guard(entry: Any, made_under: str, key: Callable[[], str]) -> None:
    manager = entry.guard_manager
    if manager.root is not None and not hasattr(manager, "fusecheck_guarded"):
        manager.fusecheck_guarded = True
        description = f"the scheduler is {'fixed' if made_under else 'stock'} (fusecheck)"
        releases.add_guard(entry, lambda _: key() == made_under, description)
