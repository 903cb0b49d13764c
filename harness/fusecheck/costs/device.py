"""What the cost rules know about a GPU."""

import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

WARP = 32
LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES = 128, 32, 16


@dataclass(frozen=True)
class Device:
    sm_count: int
    registers: int
    """The registers of one SM."""
    cache_bytes: int
    shared_bytes: int
    """The shared memory that one thread block may use."""
    bytes_per_microsecond: float
    """DRAM's peak."""
    cycles_per_microsecond: float

    @classmethod
    def of(cls, device: Any) -> "Device":
        import torch  # A Plan holds a Device, and works without torch.

        found = torch.cuda.get_device_properties(device)
        if hasattr(found, "memory_clock_rate"):
            return cls.with_properties(found)
        index = torch.cuda.current_device() if device.index is None else device.index
        return cls.with_properties(found, _clocks_from_triton(index))

    @classmethod
    def with_properties(cls, found: Any, clocks: Any = None) -> "Device":
        clocks = clocks or found
        return cls(
            found.multi_processor_count,
            found.regs_per_multiprocessor,
            found.L2_cache_size,
            getattr(found, "shared_memory_per_block_optin", 48 * 1024),
            2 * clocks.memory_clock_rate / 1000 * clocks.memory_bus_width / 8,
            clocks.clock_rate / 1000,
        )

    @property
    def data_registers(self) -> float:
        """The rest holds addresses, masks and intermediate results."""
        return 0.8 * self.registers


@functools.cache
def _clocks_from_triton(index: int) -> SimpleNamespace:
    """Before 2.10, torch does not tell them. Triton asks the same driver."""
    from triton.runtime import driver

    told = driver.active.utils.get_device_properties(index)
    return SimpleNamespace(
        clock_rate=told["sm_clock_rate"],
        memory_clock_rate=told["mem_clock_rate"],
        memory_bus_width=told["mem_bus_width"],
    )
