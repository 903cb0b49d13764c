"""Importing vLLM so that it takes the described GPU for a real one, and stays off the network."""

import functools
import logging
import os
import sys
import warnings
from importlib import import_module, metadata
from typing import Any

import torch

from ...common.errors import UsageError
from ...common.patches import returns
from ...common.releases import release_name
from ...targets.described.libraries import load_empty_driver
from ...targets.execution import torch_settings
from ...targets.execution.vllm_cache import bypass_vllms_cache
from . import plugin

RELEASES = ("0.11", "0.26", "0.35")
_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    # Otherwise vLLM looks for a route to the internet to learn its own address.
    "VLLM_HOST_IP": "127.0.0.1",
    # These time kernels for each of `compile_sizes`, which takes a GPU.
    "VLLM_ENABLE_INDUCTOR_MAX_AUTOTUNE": "0",
    "VLLM_ENABLE_INDUCTOR_COORDINATE_DESCENT_TUNING": "0",
}


def import_vllm() -> None:
    """The import changes torch's settings, which a rank puts back after each job."""
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise UsageError(
            "this workload needs vLLM, which is not installed: pip install vllm"
        ) from None
    if release_name(version) not in RELEASES:
        warnings.warn(
            f"fusecheck supports vLLM {', '.join(RELEASES)}; trying {version} anyway", stacklevel=2
        )
    os.environ.update(_VARIABLES)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    torch_settings.apply(_effects_of_import())
    bypass_vllms_cache()
    if os.environ.get(plugin.VARIABLE):
        warnings.warn(f"{plugin.VARIABLE} turns fixes on in vLLM, also under stock", stacklevel=2)
    plugin.register()  # vLLM registers plugins only once, and this rank serves many jobs.


@functools.cache
def _effects_of_import() -> torch_settings.Settings:
    before = torch_settings.current()
    load_empty_driver()
    platforms: Any = import_module("vllm.platforms")
    # vLLM detects CUDA through NVML. This platform asks torch instead.
    platforms.current_platform = import_module("vllm.platforms.cuda").NonNvmlCudaPlatform()
    # Eager code would call the bodies of some custom ops, which need a GPU, and not the ops.
    utils = vars(import_module("vllm.utils.torch_utils"))
    if "eager_bypass_custom_op" in utils:
        utils["eager_bypass_custom_op"] = _registered_op
    # A model's class is inspected in a child process, which would see no GPU.
    registry: Any = import_module("vllm.model_executor.models.registry")
    registry._run_in_subprocess = lambda fn: fn()
    _grant_all_reduce_workspace()
    # We cause both warnings ourselves, with the bypassed cache and with fake tensors.
    logging.getLogger("torch._inductor.standalone_compile").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
    return torch_settings.changes(before, torch_settings.current())


def _registered_op(op_name: str, op_func: Any, target_lib: Any = None) -> Any:
    return getattr(getattr(torch.ops, target_lib.ns if target_lib else "vllm"), op_name)


def _grant_all_reduce_workspace() -> None:
    """vLLM turns its all-reduce fusion off if FlashInfer gets no memory on the GPUs."""
    manager = import_module("vllm.compilation.backends").PostGradPassManager
    fusion = getattr(sys.modules[manager.__module__], "AllReduceFusionPass", None)
    module = sys.modules[fusion.__module__] if fusion else None
    for name in ("get_fi_ar_workspace", "get_fi_ar_quant_workspace"):
        if hasattr(module, name):
            setattr(module, name, returns(object()))
    if flashinfer := getattr(module, "flashinfer_comm", None):  # As vLLM 0.11 asks for it.
        flashinfer.trtllm_create_ipc_workspace_for_all_reduce_fusion = returns((None, None))
        flashinfer.trtllm_destroy_ipc_workspace_for_all_reduce = returns(None)
