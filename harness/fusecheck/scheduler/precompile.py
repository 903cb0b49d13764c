"""Keeping stock and fixed code apart under TORCH_CACHING_PRECOMPILE=1 (from torch 2.9).

That cache knows a function by its name and line alone, and is read when the function is decorated.
"""

import functools
import uuid
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo import eval_frame as frame_api
from torch._dynamo import eval_frame
from torch._dynamo.utils import ExactWeakKeyDictionary

from ..common.patches import Patches

BACKEND_KEY = "fusecheck.key"
"""The entry of a backend's `get_compiler_config` that marks it as ours."""
_decorating: ContextVar[str] = ContextVar("decorating", default="")
_labels = ExactWeakKeyDictionary()
_for_good = Patches()  # A package is saved after the block that it was made in has ended.


def separate_cache_entries(key: Callable[[], str]) -> None:
    """Keep the precompile cache apart by `key()`, which identifies the thread's scheduler."""
    if getattr(torch._dynamo.config, "caching_precompile", False):
        _install(key)


def _has_other_label(code: CodeType, label: str) -> bool:
    if code not in _labels:
        _labels[code] = {""} if frame_api._debug_get_precompile_entries(code) else set()
    _labels[code].add(label)
    return len(_labels[code]) > 1


@functools.cache
def _install(key: Callable[[], str]) -> None:
    from torch._dynamo.package import CompilePackage, DynamoCache
    from torch._dynamo.precompile_context import PrecompileContext

    def decorate(stock: Callable[..., Any], context: Any, function: Any) -> Any:
        of_backend = (context.compiler_config or {}).get(BACKEND_KEY)
        label = key() if of_backend is None else of_backend
        code = getattr(getattr(function, "forward", function), "__code__", None)
        if code is not None and context._package is not None and _has_other_label(code, label):
            # Loaded frames would serve the function under any backend, so none may be used now.
            frame_api._reset_precompile_entries(code)
            label = uuid.uuid4().hex
        token = _decorating.set(label)
        try:
            decorated = stock(context, function)
            if (package := context._package) is not None and not hasattr(
                package, "fusecheck_around"
            ):
                package.fusecheck_around = key()
                package.source_id = CompilePackage.source_id_from_fn(package._innermost_fn)
            return decorated
        finally:
            _decorating.reset(token)

    def labelled(stock: Callable[..., str], function: Any) -> str:
        return stock(function) + _decorating.get()

    def record(stock: Callable[..., None], cache: Any, package: Any) -> None:
        """A function that has run under two schedulers is saved for neither."""
        if getattr(package, "fusecheck_around", "") != key():
            package.fusecheck_is_mixed = True
        if hasattr(package, "fusecheck_is_mixed"):
            getattr(PrecompileContext, "_dynamo_cache_entries", {}).pop(package.source_id, None)
        else:
            stock(cache, package)

    _for_good.wrap(eval_frame._TorchDynamoContext, "__call__", decorate)
    _for_good.wrap(CompilePackage, "source_id_from_fn", labelled)
    _for_good.wrap(type(DynamoCache), "record_package", record)
