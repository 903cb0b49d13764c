"""Executing a module of output code, with its Triton kernels loaded but not compiled."""

from collections.abc import Callable
from typing import Any

from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from ...common.patches import Patches, returns


def load(code: str, stand_in: Callable[[str, Any], Any], **builders: Any) -> dict[str, Any]:
    """The module's names, with `stand_in(name, autotuner)` in place of each Triton kernel.

    `builders` replace the methods of `async_compile` that make other kinds of kernel.
    """
    with Patches() as patches:
        patches.replace(triton_helpers, "set_driver_to_gpu", returns(None))
        for name, builder in {"triton": _autotuner, "wait": returns(None), **builders}.items():
            patches.replace(AsyncCompile, name, builder)
        scope = _execute(code)
    # 2.16 defines kernels in the module itself, and earlier releases in strings.
    for name, value in list(scope.items()):
        if isinstance(value, CachingAutotuner):
            scope[name] = stand_in(name, value)
    return scope


def _autotuner(_: Any, name: str, source: str, *args: Any, **kwargs: Any) -> Any:
    """A fresh autotuner, since those in Inductor's cache drop their configs once compiled."""
    return _execute(source)[name]


def _execute(code: str) -> dict[str, Any]:
    _, path = PyCodeCache.write(code)  # Triton reads a kernel's text from its file.
    scope: dict[str, Any] = {"__name__": "output_code", "__file__": path}
    exec(compile(code, path, "exec", dont_inherit=True), scope)
    return scope
