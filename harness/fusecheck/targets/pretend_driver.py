"""Makes torch and Triton believe in a GPU that is only described. This lasts for the process."""

import ctypes
import hashlib
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.testing
from torch._subclasses import fake_tensor
from torch.utils import _triton
from triton.backends.compiler import GPUTarget

from ..errors import FusecheckError
from ..files import cache_folder, locked
from .description import Description


def returns(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def pretend(description: Description) -> None:
    name = description.name
    gpu = SimpleNamespace(name=name, gcnArchName=name, **description.properties)
    prefers_cudnn_attention = (gpu.major, gpu.minor) in ((9, 0), (10, 0))
    ctypes.CDLL(str(_built_shim())).install(prefers_cudnn_attention)
    _answer_torch(gpu)
    _answer_triton(gpu)


def _built_shim() -> Path:
    source, root = Path(__file__).with_name("driver_shim.cpp"), Path(torch.__file__).parent
    key = hashlib.sha256(torch.__version__.encode() + source.read_bytes()).hexdigest()[:16]
    library = cache_folder() / "shims" / f"{key}.so"
    if library.exists():
        return library
    compiler, unfinished = os.environ.get("CXX", "g++"), library.with_suffix(".tmp")
    command = [compiler, "-std=c++20", "-shared", "-fPIC", "-w", str(source), f"-o{unfinished}"]
    command += [f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
    with locked(library.parent):
        if library.exists():
            return library
        try:
            subprocess.run(command, check=True, capture_output=True, text=True)
        except FileNotFoundError:
            raise FusecheckError(f"generating code without a GPU needs {compiler}") from None
        except subprocess.CalledProcessError as error:
            raise FusecheckError(
                f"{compiler} failed on {source}:\n{error.stderr[-2000:]}"
            ) from None
        return unfinished.replace(library)


class _Generator(torch.Generator):
    """Stands in for the CUDA generator, which checkpointing clones to recompute random ops."""

    device = torch.device("cuda", 0)

    def clone_state(self) -> torch.Generator:
        return _Generator()


def _answer_torch(gpu: SimpleNamespace) -> None:
    # Patch beneath torch.cuda's public functions where possible: torch keeps aliases of them.
    answers = {
        "_C._cuda_getDeviceCount": 1,
        "_C._cuda_getDevice": 0,
        "_C._cuda_getCurrentRawStream": 0,
        "_C._cuda_setDevice": None,
        "_C._cuda_synchronize": None,
        "_C._accelerator_getDefaultGenerator": _Generator(),
        "cuda._lazy_init": None,
        "cuda._lazy_call": None,
        "cuda._device_count_nvml": 1,
        "cuda._exchange_device": 0,
        "cuda._maybe_exchange_device": 0,
        "cuda._get_device_properties": gpu,
        "cuda.current_stream": torch.Stream(stream_id=0, device_index=0, device_type=1),
        "cuda.get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "cuda.set_rng_state": None,
        "cuda.graphs._cuda_isCurrentStreamCapturing": False,
        "distributed.is_nccl_available": True,
    }
    for path, answer in answers.items():
        owner, _, name = f"torch.{path}".rpartition(".")
        setattr(sys.modules[owner], name, returns(answer))
    torch.cuda.default_generators = (_Generator(),)
    # A CPU-only build lacks these CUDA kernels and would decompose the operators differently.
    if torch.version.cuda is None:
        for name in ("aten::_fused_rms_norm", "aten::silu_backward", "aten::mish_backward"):
            torch.library.impl(name, "CUDA", returns(None))
    # Fake tensors touch the real device whenever they believe that there is one.
    fake_tensor.init_gpu_context = returns(None)
    fake_tensor.FakeTensorMode.avoid_device_init = True


def _answer_triton(gpu: SimpleNamespace) -> None:
    properties = {
        "max_shared_mem": gpu.shared_memory_per_block_optin,
        "multiprocessor_count": gpu.multi_processor_count,
        "mem_clock_rate": gpu.memory_clock_rate,
        "mem_bus_width": gpu.memory_bus_width,
    }
    driver = SimpleNamespace(
        get_current_target=returns(GPUTarget("cuda", gpu.major * 10 + gpu.minor, gpu.warp_size)),
        get_current_device=returns(0),
        get_device_interface=returns(torch.cuda),
        utils=SimpleNamespace(get_device_properties=returns(properties)),
    )
    triton.runtime.driver.set_active(driver)
    triton.testing.nvsmi = returns([gpu.clock_rate // 1000])  # Asked only for the top clock.
    for query in vars(_triton).values():  # They may have cached "no GPU" already.
        getattr(query, "cache_clear", returns(None))()
