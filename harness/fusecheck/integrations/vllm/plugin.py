"""`FUSECHECK_FIXES=all vllm serve ...`: vLLM calls `register` in each of its processes."""

import os
import sys
from contextlib import ExitStack

from ...common.errors import UsageError

VARIABLE = "FUSECHECK_FIXES"
_until_exit = ExitStack()


def register() -> None:
    """Each call replaces the one before. Without the variable, nothing is imported or changed."""
    _until_exit.close()
    names = os.environ.get(VARIABLE, "").replace(",", " ").split()
    activation = sys.modules.get("fusecheck.scheduler.activation")
    if not names and not (activation and activation.switch.current):
        return
    from vllm.config import VllmConfig

    from ...common.patches import Patches
    from ...scheduler import caches
    from ...scheduler.activation import switch, turned_on
    from ...scheduler.registry import choose

    if names:
        try:
            fixes = choose(None if names == ["all"] else names)
        except ValueError as error:
            raise UsageError(f"{VARIABLE}: {error}, or all") from None
        _until_exit.enter_context(turned_on(fixes, here=False, everywhere=True))
    else:  # The program may have turned the scheduler on before it imported vLLM.
        caches.separate_in_vllm(_until_exit.enter_context(Patches()), VllmConfig, switch.key)
