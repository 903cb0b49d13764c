"""A GPU with its peak rates and its links, which is all that the price of a step asks about."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace

from .device import Device

TERAFLOPS, LINKS = ("fp64", "fp32", "tf32", "bf16", "fp8"), ("node", "network", "host")
_GENERATIONS = {
    (7, 0): ((64, 128, 128, 1024, 1024), (150, 12.5, 16)),
    (7, 5): ((4, 128, 128, 1024, 1024), (16, 12.5, 16)),
    (8, 0): ((128, 128, 1024, 2048, 2048), (300, 25, 32)),
    (8, 6): ((4, 256, 512, 1024, 1024), (32, 25, 32)),
    (8, 9): ((4, 256, 512, 1024, 2048), (32, 25, 32)),
    (9, 0): ((256, 256, 2048, 4096, 8192), (450, 50, 64)),
    (10, 0): ((128, 256, 4096, 8192, 16384), (900, 50, 64)),
    (12, 0): ((4, 256, 512, 1024, 2048), (64, 50, 64)),
}
"""By compute capability: an SM's dense flops in a cycle, and the links of the usual server."""
_HIGHEST_TENSOR_KILOHERTZ = 1_830_000
"""NVIDIA gives its rates at a lower clock than the driver reports for Hopper and later."""


@dataclass(frozen=True)
class Machine:
    device: Device
    teraflops: dict[str, float]
    links: dict[str, float]
    """In GB/s each way, for one GPU: to its node's other GPUs, to other nodes and to the host."""

    @classmethod
    def of(
        cls,
        properties: Mapping[str, int],
        teraflops: Mapping[str, float] | None = None,
        links: Mapping[str, float] | None = None,
    ) -> "Machine":
        """What is not given follows from the GPU's generation."""
        capability = properties["major"], properties["minor"]
        generation = max((x for x in _GENERATIONS if x <= capability), default=min(_GENERATIONS))
        per_cycle, usual_links = _GENERATIONS[generation]
        kilohertz = min(properties["clock_rate"], _HIGHEST_TENSOR_KILOHERTZ)
        cycles = properties["multi_processor_count"] * kilohertz / 1e9
        peaks = {name: round(x * cycles, 1) for name, x in zip(TERAFLOPS, per_cycle, strict=True)}
        return cls(
            Device.with_properties(SimpleNamespace(**properties)),
            peaks | dict(teraflops or {}),
            dict(zip(LINKS, usual_links, strict=True)) | dict(links or {}),
        )

    def flops_per_microsecond(self, dtype: str) -> float:
        return 1e6 * self.teraflops[dtype]

    def bytes_per_microsecond(self, link: str) -> float:
        return 1e3 * self.links[link]


H100 = Machine.of(
    {
        "major": 9,
        "minor": 0,
        "multi_processor_count": 132,
        "clock_rate": 1980000,
        "regs_per_multiprocessor": 65536,
        "shared_memory_per_block_optin": 232448,
        "L2_cache_size": 52428800,
        "memory_clock_rate": 2619000,
        "memory_bus_width": 5120,
    }
)
"""The GPU on which the constants are fitted. It also prices a plan that names no GPU."""


def ranks_per_node(world_size: int) -> int:
    """Nodes are taken to be alike, and to have up to eight GPUs."""
    return max(size for size in range(1, 9) if world_size % size == 0)
