"""A GPU that is only described: its tensors are fake, and its code is generated but not run.

Only `target` and `codegen` import Inductor, which a program must be able to configure first.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    if name == "DescribedGpu":
        from .target import DescribedGpu

        return DescribedGpu
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
