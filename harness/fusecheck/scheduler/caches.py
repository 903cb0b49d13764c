"""Keeping stock and fixed code apart in the caches on disk."""

import functools
import hashlib
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..common.patches import Patches, returns
from . import failures
from .registry import Fixes


@functools.cache
def key_of(fixes: Fixes) -> str:
    """A hash of the fixes' names and sources, for cache keys. It is empty for stock."""
    if not fixes:
        return ""
    top = Path(__file__).parents[1]
    folders = top / "scheduler", top / "costs"
    sources = sorted(x for each in folders for x in each.rglob("*") if x.suffix in (".py", ".json"))
    names = " ".join(fix.name for fix in fixes).encode()
    return hashlib.sha256(b"".join([names, *(path.read_bytes() for path in sources)])).hexdigest()


def separate(patches: Patches, key: Callable[[], str]) -> None:
    """Add `key()` to the keys of the caches on disk. `patches` act only where a fix is on."""
    from torch._inductor.codecache import FxGraphHashDetails
    from torch._inductor.compile_fx_ext import _SerializedFxCompile

    def with_key(stock: Callable[..., None], details: Any, *args: Any, **kwargs: Any) -> None:
        """Inductor and AOTAutograd both pickle this object into their local and remote keys."""
        stock(details, *args, **kwargs)
        details.fusecheck = key()

    patches.wrap(FxGraphHashDetails, "__init__", with_key)
    # Another process would compile without the fixes. A graph that cannot be serialised is compiled
    # in this one.
    patches.wrap(_SerializedFxCompile, "serialize_compile", returns(None))
    if config := getattr(sys.modules.get("vllm.config"), "VllmConfig", None):
        separate_in_vllm(patches, config, key)


def separate_in_vllm(patches: Patches, config: Any, key: Callable[[], str]) -> None:
    """vLLM finds its compiled graphs by a hash of its own, without asking Inductor."""

    def with_key(stock: Callable[..., Any], *args: Any) -> Any:
        theirs, ours = stock(*args), key()[:10]
        if not ours:
            return theirs
        return theirs + ours if isinstance(theirs, str) else {**theirs, "fusecheck": ours}

    # Newer vLLM releases return the key's factors, and hash them later.
    name = next((x for x in ("compile_factors", "compute_hash") if hasattr(config, x)), None)
    if name is None:
        problem = "this vLLM's cache key is not known: set VLLM_DISABLE_COMPILE_CACHE=1"
        if failures.is_strict():
            raise failures.FixFailed(problem)
        warnings.warn(f"fusecheck: {problem}", stacklevel=2)
    elif not hasattr(getattr(config, name), "__wrapped__"):
        patches.wrap(config, name, with_key)
