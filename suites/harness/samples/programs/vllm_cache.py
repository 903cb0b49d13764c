"""Starts of a toy model under vLLM's backend on the CPU, which all name one `cache_dir`."""

import os
import sys

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", HF_HUB_OFFLINE="1")

import torch
from vllm.compilation.counter import compilation_counter
from vllm.compilation.decorators import support_torch_compile
from vllm.config import CompilationConfig, DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.ray.ray_env import get_env_vars_to_copy

from fusecheck.integrations.vllm import plugin


@support_torch_compile
class Toy(torch.nn.Module):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()

    def forward(self, x: torch.Tensor):
        return x.relu() @ x.T


for fixes in sys.argv[2:]:
    os.environ[plugin.VARIABLE] = "" if fixes == "stock" else fixes
    plugin.register()
    torch._dynamo.reset()
    compilation = CompilationConfig(
        mode=3, backend="inductor", cudagraph_mode="NONE", compile_sizes=[], cache_dir=sys.argv[1]
    )
    config = VllmConfig(device_config=DeviceConfig("cpu"), compilation_config=compilation)
    config.compilation_config.mode = 3
    before = compilation_counter.num_inductor_compiles
    with set_current_vllm_config(config), set_forward_context(None, config), torch.inference_mode():
        Toy(vllm_config=config)(torch.ones(8, 16))
    compiled = compilation_counter.num_inductor_compiles - before
    print(f"compiled {compiled}, inherited by Ray: {plugin.VARIABLE in get_env_vars_to_copy()}")
