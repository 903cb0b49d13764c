"""Asking Triton whether it takes a kernel, while the group can still be left to stock."""

import functools
import re

from torch._inductor.codecache import PyCodeCache
from torch._inductor.utils import Placeholder
from triton.runtime.errors import OutOfResources

_NAME = "triton_trial"


@functools.lru_cache(maxsize=1024)  # A model's layers repeat their kernels.
def compile_with_triton(source: str, shared_bytes: int) -> None:
    """Compile `source`, and raise what Triton raises. `shared_bytes` is the device's limit."""
    source = re.sub(f"{Placeholder.KERNEL_NAME!s}|{Placeholder.DESCRIPTIVE_NAME!s}", _NAME, source)
    autotuner = getattr(PyCodeCache.load(source), _NAME)
    # The autotuner itself passes over any further tiling that does not fit.
    binary = autotuner._precompile_config(autotuner.configs[0]).kernel
    if (needed := getattr(binary, "metadata", binary).shared) > shared_bytes:
        raise OutOfResources(needed, shared_bytes, "shared memory")
