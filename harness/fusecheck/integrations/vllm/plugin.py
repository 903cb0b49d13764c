"""`FUSECHECK_FIXES=all vllm serve ...`: vLLM calls `register` in each of its processes."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from ...common.errors import UsageError

VARIABLE = "FUSECHECK_FIXES"
_until_exit = ExitStack()
_log = logging.getLogger("vllm.fusecheck")
"""Below vLLM's own logger, so that it gets the same handler and level."""


def register() -> None:
    """Each call replaces the one before. Without the variable, nothing is imported or changed."""
    _until_exit.close()
    names = os.environ.get(VARIABLE, "").replace(",", " ").split()
    activation = sys.modules.get("fusecheck.scheduler.activation")
    if not names and not (activation and activation.switch.current):
        return
    from vllm import envs
    from vllm.compilation.backends import CompilerManager
    from vllm.config import VllmConfig

    from ...common.patches import Patches
    from ...scheduler import caches
    from ...scheduler.activation import switch, turned_on
    from ...scheduler.registry import choose

    patches = _until_exit.enter_context(Patches())
    patches.wrap(CompilerManager, "initialize_cache", partial(_in_own_folder, switch.key))
    if not names:  # The program may have turned the scheduler on before it imported vLLM.
        caches.separate_in_vllm(patches, VllmConfig, switch.key)
        return
    try:
        fixes = choose(None if names == ["all"] else names)
    except ValueError as error:
        raise UsageError(f"{VARIABLE}: {error}, or all") from None
    _until_exit.enter_context(turned_on(fixes, here=False, everywhere=True))
    # Ray's workers inherit the variables that vLLM lists as its own.
    envs.environment_variables[VARIABLE] = partial(os.environ.get, VARIABLE)
    patches.callback(envs.environment_variables.pop, VARIABLE)
    _log.info("fusecheck has turned on: %s", ", ".join(fix.name for fix in fixes) or "no fix")


def _in_own_folder(
    key: Callable[[], str],
    stock: Callable[..., None],
    manager: Any,
    cache_dir: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Where the user has set `cache_dir`, vLLM takes whatever is in it, and asks for no hash."""
    if ours := key()[:10]:
        before, rank, after = cache_dir.rpartition(f"{os.sep}rank_")
        inner = rank + after if rank else ""  # vLLM may cut this ending off again.
        cache_dir = os.path.join(before if rank else cache_dir, f"fusecheck-{ours}") + inner
        os.makedirs(cache_dir, exist_ok=True)
    stock(manager, cache_dir, *args, **kwargs)
