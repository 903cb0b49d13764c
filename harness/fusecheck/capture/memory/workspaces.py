"""The memory that a library takes for itself while it works. See docs/steps.md for the method."""

import torch

from ...plan import Launch

_MIB = 1 << 20


def kept_by_cublas() -> int:
    """For each thread and stream that has run a matmul."""
    major, _ = torch.cuda.get_device_capability()
    return 32 * _MIB if major >= 9 else 8 * _MIB + (128 << 10)


def taken_by(launch: Launch) -> int:
    return 0
