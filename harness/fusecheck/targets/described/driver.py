"""Makes torch and Triton believe in a GPU that is only described. This lasts for the process."""

import ctypes
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.testing
from torch._subclasses import fake_tensor
from torch.utils import _triton
from triton.backends.compiler import GPUTarget

from ...common.patches import returns
from ..description import Description
from .libraries import built


def install_fake_driver(description: Description, count: int = 1) -> None:
    """The machine has `count` such GPUs."""
    name = description.name
    gpu = SimpleNamespace(
        name=name, gcnArchName=name, uuid=uuid.UUID(int=0), **description.properties
    )
    root = Path(torch.__file__).parent
    parts = ("attention_shim.cpp", "driver_shim.cpp")
    source = "".join(Path(__file__).with_name(part).read_text() for part in parts)
    options = ["-std=c++20", f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
    shim = ctypes.CDLL(str(built(source, options, torch.__version__)))
    shim.install(gpu.major, gpu.minor, count)
    _answer_torch(gpu, count)
    _keep_current_device(shim)
    _answer_triton(gpu)


class _Generator(torch.Generator):
    """Stands in for the CUDA generator, which checkpointing clones to recompute random ops."""

    device = torch.device("cuda", 0)

    def clone_state(self) -> torch.Generator:
        return _Generator()


def _answer_torch(gpu: SimpleNamespace, count: int) -> None:
    # Patch beneath torch.cuda's public functions where possible: torch keeps aliases of them.
    answers = {
        "_C._cuda_getDeviceCount": count,
        "_C._cuda_getCurrentRawStream": 0,
        "_C._cuda_synchronize": None,
        "_C._cuda_emptyCache": None,
        "_C._accelerator_getDefaultGenerator": _Generator(),
        "cuda._lazy_init": None,
        "cuda._lazy_call": None,
        "cuda._device_count_nvml": count,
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
    torch.cuda.default_generators = (_Generator(),) * count
    # A CPU-only build lacks these CUDA kernels and would decompose the operators differently.
    if torch.version.cuda is None:
        for name in ("aten::_fused_rms_norm", "aten::silu_backward", "aten::mish_backward"):
            torch.library.impl(name, "CUDA", returns(None))
    # Fake tensors touch the real device whenever they believe that there is one.
    fake_tensor.init_gpu_context = returns(None)
    fake_tensor.FakeTensorMode.avoid_device_init = True


def _keep_current_device(shim: Any) -> None:
    def exchange(index: int) -> int:
        return shim.exchange_device(index) if index >= 0 else -1

    torch._C._cuda_getDevice = lambda: shim.current_device()
    torch._C._cuda_setDevice = exchange
    torch._C._cuda_getCurrentStream = lambda index: (shim.get_stream(), index, 1)
    torch._C._cuda_setStream = lambda stream_id, **_: shim.set_stream(stream_id)
    # Dynamo needs a function of its own for each.
    torch.cuda._exchange_device = lambda index: exchange(index)
    torch.cuda._maybe_exchange_device = lambda index: exchange(index)


def _answer_triton(gpu: SimpleNamespace) -> None:
    properties = {
        "max_shared_mem": gpu.shared_memory_per_block_optin,
        "multiprocessor_count": gpu.multi_processor_count,
        "sm_clock_rate": gpu.clock_rate,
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
    for query in vars(_triton).values():  # These queries may have cached "no GPU" already.
        getattr(query, "cache_clear", returns(None))()
