"""Keeping stock and fixed code apart under TORCH_CACHING_PRECOMPILE=1 (from torch 2.9).

That cache knows a function by its name and line alone, and is read when the function is decorated.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch._dynamo import eval_frame

from .patches import Patches

BACKEND_KEY = "fusecheck.key"
"""The entry of a backend's `get_compiler_config` that marks it as ours."""
_decorating: ContextVar[str] = ContextVar("decorating", default="")
_for_good = Patches()  # A package is saved after the block that it was made in has ended.


def keep_apart(key: Callable[[], str]) -> None:
    """`key` tells the calling thread's scheduler."""
    if getattr(torch._dynamo.config, "caching_precompile", False):
        _install(key)


@functools.cache
def _install(key: Callable[[], str]) -> None:
    from torch._dynamo.package import CompilePackage, DynamoCache
    from torch._dynamo.precompile_context import PrecompileContext

    def decorate(stock: Callable[..., Any], context: Any, function: Any) -> Any:
        of_backend = (context.compiler_config or {}).get(BACKEND_KEY)
        label = key() if of_backend is None else of_backend
        if context._package is not None:
            context._package.fusecheck_key, context._package.fusecheck_around = label, key()
        token = _decorating.set(label)
        try:
            return stock(context, function)
        finally:
            _decorating.reset(token)

    def to_load(stock: Callable[..., str], function: Any) -> str:
        return stock(function) + _decorating.get()

    def to_save(stock: Callable[..., str], package: Any) -> str:
        return stock(package) + ("" if _decorating.get() else getattr(package, "fusecheck_key", ""))

    def record(stock: Callable[..., None], cache: Any, package: Any) -> None:
        """A function that has run under two schedulers is saved for neither."""
        if getattr(package, "fusecheck_around", "") != key():
            package.fusecheck_is_mixed = True
        if hasattr(package, "fusecheck_is_mixed"):
            PrecompileContext._dynamo_cache_entries.pop(package.source_id, None)
        else:
            stock(cache, package)

    _for_good.wrap(eval_frame._TorchDynamoContext, "__call__", decorate)
    _for_good.wrap(CompilePackage, "source_id_from_fn", to_load)
    _for_good.wrap(CompilePackage, "source_id", to_save)
    _for_good.wrap(type(DynamoCache), "record_package", record)
