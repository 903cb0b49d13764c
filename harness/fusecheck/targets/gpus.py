"""The GPUs that this process may use, without importing torch or creating a CUDA context."""

import ctypes
import json
import re
import subprocess
import sys
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field

_DRIVER_SECONDS = 60
# torch's name for each property, and the number of its CUdevice_attribute.
_ATTRIBUTES = {
    "major": 75,
    "minor": 76,
    "multi_processor_count": 16,
    "warp_size": 10,
    "regs_per_multiprocessor": 82,
    "max_threads_per_multi_processor": 39,
    "max_threads_per_block": 1,
    "L2_cache_size": 38,
    "shared_memory_per_block": 8,
    "shared_memory_per_block_optin": 97,
    "shared_memory_per_multiprocessor": 81,
    "clock_rate": 13,
    "memory_clock_rate": 36,
    "memory_bus_width": 37,
    "is_integrated": 18,
    "is_multi_gpu_board": 84,
}
PROPERTIES = (*_ATTRIBUTES, "total_memory")


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    properties: Mapping[str, int] = field(default_factory=dict, compare=False)

    @property
    def problem(self) -> str | None:
        """Why the GPU cannot be described. It can still run ranks."""
        missing = [name for name in PROPERTIES if name not in self.properties]
        return f"the CUDA driver does not report {', '.join(missing)}" if missing else None


@dataclass(frozen=True)
class Found:
    gpus: tuple[Gpu, ...]
    problem: str | None = None
    """Why no GPU was found."""


def find_gpus() -> Found:
    """Asks the driver, so `CUDA_VISIBLE_DEVICES` means exactly what it means to CUDA.

    That happens in a child process: a broken driver may hang or crash, and CUDA cannot be forked.
    """
    command = [sys.executable, "-I", __file__]
    try:
        child = subprocess.run(command, capture_output=True, text=True, timeout=_DRIVER_SECONDS)
    except subprocess.TimeoutExpired:
        return Found((), f"the CUDA driver did not answer within {_DRIVER_SECONDS} s")
    if child.returncode:
        return Found((), child.stderr.strip() or f"the CUDA driver crashed ({child.returncode})")
    gpus = tuple(Gpu(*fields) for fields in json.loads(child.stdout))
    return Found(gpus, None if gpus else "the CUDA driver lists no device")


def device_model(name: str) -> str:
    """`NVIDIA H100 80GB HBM3` -> `h100`. Golden files are kept for each model."""
    words = re.findall(r"[a-z0-9]+", name.lower().removeprefix("nvidia"))
    return next((word for word in words if re.fullmatch(r"[a-z]+\d+[a-z]?", word)), "-".join(words))


def for_sharing_a_gpu(rank: int) -> dict[str, str]:
    """NCCL refuses two ranks of one host on one GPU, so each poses as a host of its own."""
    return {
        "NCCL_HOSTID": f"fusecheck{rank}",
        "NCCL_IB_DISABLE": "1",
        "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
    }


def _properties(driver: ctypes.CDLL, device: ctypes.c_int) -> dict[str, int]:
    value, memory, known = ctypes.c_int(), ctypes.c_size_t(), {}
    for name, attribute in _ATTRIBUTES.items():
        if driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device) == 0:
            known[name] = value.value
    if driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device) == 0:
        known["total_memory"] = memory.value
    return known


def _ask_driver() -> list[tuple[str, str, dict[str, int]]]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        sys.exit("there is no CUDA driver (libcuda.so.1)")

    def call(function: str, *args: object) -> None:
        if status := getattr(driver, function)(*args):
            text = ctypes.c_char_p()
            driver.cuGetErrorString(status, ctypes.byref(text))
            sys.exit(f"{function} failed: {(text.value or b'').decode()} (CUDA error {status})")

    count, device = ctypes.c_int(), ctypes.c_int()
    name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    gpus = []
    for ordinal in range(count.value):
        call("cuDeviceGet", ctypes.byref(device), ordinal)
        call("cuDeviceGetName", name, len(name), device)
        call("cuDeviceGetUuid_v2", identity, device)
        prefix = "MIG" if b" MIG " in name.value else "GPU"
        unique = f"{prefix}-{uuid.UUID(bytes=identity.raw)}"
        gpus.append((unique, name.value.decode(), _properties(driver, device)))
    return gpus


if __name__ == "__main__":
    print(json.dumps(_ask_driver()))
