"""What the cost rules know about a GPU."""

from dataclasses import dataclass
from typing import Any

import torch

WARP = 32
LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES = 128, 32, 16
_H100_KILOHERTZ, _H100_BANDWIDTH_PER_SM = 1_980_000, 3_352_320 / 132


@dataclass(frozen=True)
class Device:
    sm_count: int
    registers: int
    """Of one SM."""
    cache_bytes: int
    shared_bytes: int
    """The shared memory that one thread block may use."""
    bytes_per_microsecond: float
    """DRAM's peak."""
    cycles_per_microsecond: float

    @classmethod
    def of(cls, device: torch.device) -> "Device":
        return cls.with_properties(torch.cuda.get_device_properties(device))

    @classmethod
    def with_properties(cls, found: Any) -> "Device":
        return cls(
            found.multi_processor_count,
            found.regs_per_multiprocessor,
            found.L2_cache_size,
            getattr(found, "shared_memory_per_block_optin", 48 * 1024),
            _bandwidth(found),
            getattr(found, "clock_rate", _H100_KILOHERTZ) / 1000,
        )

    @property
    def data_registers(self) -> float:
        """The rest holds addresses, masks and intermediate results."""
        return 0.8 * self.registers


def _bandwidth(found: Any) -> float:
    if not hasattr(found, "memory_clock_rate"):  # Torch 2.8 tells no clocks.
        return _H100_BANDWIDTH_PER_SM * found.multi_processor_count
    return 2 * found.memory_clock_rate / 1000 * found.memory_bus_width / 8
