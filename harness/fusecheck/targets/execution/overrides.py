"""Settings that win even over those in the user's code, so that `diff` can try each one."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch._inductor import config

from ...capture.settings import current_passes, passes_in
from ...common.errors import UsageError
from ...common.patches import Patches
from ...plan.settings import FIXES, FORCED_OPTIONS, SKIPPED_PASSES
from ...scheduler import fixed_scheduler
from ...scheduler.activation import switch
from ...scheduler.registry import choose


@contextmanager
def overriding(overrides: Mapping[str, Any]) -> Iterator[None]:
    """The options of `torch.compile` reach Inductor as an argument, so that is where these go."""
    from torch._inductor import compile_fx

    forced, skipped = overrides.get(FORCED_OPTIONS, {}), overrides.get(SKIPPED_PASSES, ())
    try:
        fixes = choose(overrides[FIXES]) if FIXES in overrides else None
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot use {FIXES}: {error}") from None
    is_inside = False

    def compile_graph(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal is_inside
        if is_inside:  # Stock calls itself once it has applied the options.
            return stock(*args, **kwargs)
        with config.patch(options := {**(kwargs.get("config_patches") or {}), **forced}):
            options |= _without_passes(skipped)
        is_inside = True
        try:
            with switch.to(switch.current if fixes is None else fixes):
                return stock(*args, **kwargs | {"config_patches": options})
        finally:
            is_inside = False

    with Patches() as patches:
        if fixes is not None:
            patches.enter_context(fixed_scheduler([fix.name for fix in fixes]))
        patches.wrap(compile_fx, "compile_fx", compile_graph)
        yield


def _without_passes(names: Collection[str]) -> dict[str, Any]:
    """New values for the options that hold the passes with these names."""
    options: dict[str, Any] = {}
    for option, unwanted, name in current_passes():
        if name in names:
            holder = options.get(option, getattr(config, option))
            kept = [each for each in passes_in(holder) if each is not unwanted]
            if holder is unwanted or isinstance(holder, list | tuple):
                options[option] = kept or None
            else:
                options[option] = copy.copy(holder)
                options[option].passes = kept
    return options
