"""The small native libraries that stand in for the CUDA driver, built once and kept."""

import ctypes
import hashlib
import os
import re
import subprocess
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ...common.errors import FusecheckError
from ...common.files import cache_folder, locked

_CUDA_ERROR_NO_DEVICE = 100
_VARIANTS = ("", "_v2", "_v3", "_v4", "_ptds", "_ptsz", "_v2_ptds", "_v2_ptsz")


def built(source: str, options: Sequence[str], version: str = "") -> Path:
    """A shared library from C++ `source`. `version` is that of what it links to."""
    key = hashlib.sha256(f"{version}{source}".encode()).hexdigest()[:16]
    library = cache_folder() / "shims" / f"{key}.so"
    if library.exists():
        return library
    compiler, unfinished = os.environ.get("CXX", "g++"), library.with_suffix(".tmp")
    command = [compiler, "-shared", "-fPIC", "-w", f"-o{unfinished}", "-xc++", "-", *options]
    with locked(library.parent):
        if library.exists():
            return library
        try:
            subprocess.run(command, input=source, check=True, capture_output=True, text=True)
        except FileNotFoundError:
            raise FusecheckError(f"generating code without a GPU needs {compiler}") from None
        except subprocess.CalledProcessError as error:
            raise FusecheckError(
                f"{compiler} failed on the CUDA driver's stand-in:\n{error.stderr[-2000:]}"
            ) from None
        return unfinished.replace(library)


def load_empty_driver() -> None:
    """Extensions that link to libcuda must load to declare their ops. This one has no devices."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        source = "".join(
            f'extern "C" int {name}{variant}() {{ return {_CUDA_ERROR_NO_DEVICE}; }}\n'
            for name in sorted(_driver_functions())
            for variant in _VARIANTS
        )
        ctypes.CDLL(str(built(source, ["-Wl,-soname,libcuda.so.1"])))


def _driver_functions() -> set[str]:
    """From the headers that Triton and NVIDIA's wheels ship."""
    places = {"triton": "backends/nvidia/include/cuda.h", "nvidia": "*/include/cuda.h"}
    headers = (
        header
        for package, pattern in places.items()
        for folder in getattr(find_spec(package), "submodule_search_locations", ())
        for header in Path(folder).glob(pattern)
    )
    declared = re.compile(rb"CUDAAPI (cu[A-Za-z0-9]+)")
    return {name.decode() for header in headers for name in declared.findall(header.read_bytes())}
