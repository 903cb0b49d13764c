"""The GPUs that this process may use, without importing torch or creating a CUDA context."""

import ctypes
import json
import re
import subprocess
import sys
import uuid
from dataclasses import dataclass

_DRIVER_SECONDS = 60


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str


@dataclass(frozen=True)
class Found:
    gpus: tuple[Gpu, ...]
    problem: str | None = None
    """Why there are none."""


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


def _ask_driver() -> list[tuple[str, str]]:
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
        gpus.append((f"{prefix}-{uuid.UUID(bytes=identity.raw)}", name.value.decode()))
    return gpus


if __name__ == "__main__":
    print(json.dumps(_ask_driver()))
