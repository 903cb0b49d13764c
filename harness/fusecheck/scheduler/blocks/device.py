"""What the cost rules know about a GPU."""

from dataclasses import dataclass
from typing import Any

import torch

WARP = 32


@dataclass(frozen=True)
class Device:
    sm_count: int
    registers: int
    """Of one SM."""
    cache_bytes: int
    shared_bytes: int
    """The shared memory that one thread block may use."""

    @classmethod
    def of(cls, device: torch.device) -> "Device":
        found: Any = torch.cuda.get_device_properties(device)
        return cls(
            found.multi_processor_count,
            found.regs_per_multiprocessor,
            found.L2_cache_size,
            getattr(found, "shared_memory_per_block_optin", 48 * 1024),
        )

    @property
    def data_registers(self) -> float:
        """The rest holds addresses, masks and intermediate results."""
        return 0.8 * self.registers
