"""What the fixed scheduler has to know about differences between torch releases."""

from collections.abc import Callable
from typing import Any

from ...common.releases import running


def size_estimate(sizevars: Any, size: Any) -> int:
    """A typical value of `size`, also when it is unbacked. Adds no guard."""
    from torch._inductor import config

    estimate = getattr(sizevars, "optimization_hint", None) or sizevars.size_hint
    return int(estimate(size, fallback=config.unbacked_symint_fallback))


def add_size_guard(sizevars: Any, size: Any, limit: int) -> None:
    """The graph is compiled anew when `size` goes over `limit`."""
    (getattr(sizevars, "check_leq", None) or sizevars.guard_leq)(size, limit)


def for_ahead_of_time(compiled: Any) -> Any:
    """Make a result serialisable for `aot_compile`, which does that itself only for Inductor."""
    from torch._functorch import config

    if not getattr(config, "bypass_autograd_cache_key", False) or running() < (2, 10):
        return compiled
    from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable

    return BundledAOTAutogradSerializableCallable(compiled)


def add_guard(cache_entry: Any, holds: Callable[[Any], bool], description: str) -> None:
    root = cache_entry.guard_manager.root
    try:
        root.add_lambda_guard(holds, [description], None)
    except TypeError:  # Before 2.11, `add_lambda_guard` takes no user's stack.
        root.add_lambda_guard(holds, [description])
