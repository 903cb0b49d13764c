"""Keeping vLLM's own compile cache out of a capture, for workloads and programs alike."""

import os
from importlib import import_module


def bypass_vllms_cache(_: object = None) -> None:
    """Turn vLLM's cache off, as a hit would skip Inductor, but keep its ahead-of-time compiling."""
    envs = import_module("vllm.envs")
    for name in ("VLLM_USE_AOT_COMPILE", "VLLM_USE_MEGA_AOT_ARTIFACT"):
        if hasattr(envs, name):
            os.environ[name] = str(int(getattr(envs, name)))
    os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"
