"""Stand-ins for the few things in vLLM's worker that need other ranks, a GPU or a tokenizer."""

import gc
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm
from vllm import envs
from vllm.distributed import parallel_state
from vllm.model_executor import utils
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.model_loader import dummy_loader
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.v1.worker import gpu_worker

from ...common.patches import Patches, returns
from ...targets.described import values
from ...targets.described.runtime import NoOp


def stand_in(patches: Patches, config: Any) -> None:
    _forget_the_last_engine(patches)
    _groups_without_transport(patches)
    _replicas_have_the_same_batch(patches, config.parallel_config.data_parallel_rank)
    _no_processor(patches)
    _ops_without_fake_kernels(patches)
    _no_flashinfer_kernels(patches)
    _weights_as_if_loaded(patches)
    # These build and time kernels, and change no launch of a step.
    for name in ("kernel_warmup", "warmup_kernels"):
        if hasattr(gpu_worker, name):
            patches.replace(gpu_worker, name, returns(None))
    patches.replace(gc, "collect", returns(0))  # vLLM asks for one around each CUDA graph.
    patches.replace(gc, "freeze", returns(None))
    for name in ("display", "close"):
        patches.replace(tqdm, name, returns(None))


def _forget_the_last_engine(patches: Patches) -> None:
    """One process captures several ranks in turn, and each must start as a new worker does."""
    for name, value in list(vars(parallel_state).items()):
        if isinstance(value, parallel_state.GroupCoordinator):
            setattr(parallel_state, name, None)
    parallel_state._group_name_counter.clear()
    rotary_embedding._ROPE_DICT.clear()  # Its tables belong to an earlier job's fake mode.
    vars(import_module("vllm.compilation.monitor"))["cudagraph_capturing_enabled"] = True
    if workspace := sys.modules.get("vllm.v1.worker.workspace"):
        workspace.reset_workspace_manager()
    if hasattr(envs, "enable_envs_cache"):
        patches.replace(import_module("vllm.v1.engine.core"), "enable_envs_cache", returns(None))


def _weights_as_if_loaded(patches: Patches) -> None:
    """Leave the weights without values, as vLLM takes a negative scale for one never loaded."""

    def forget(what: Any, *args: Any, **kwargs: Any) -> None:
        values.forget([*what.parameters()] if isinstance(what, torch.nn.Module) else what)

    for name in ("initialize_dummy_weights", "initialize_single_dummy_weight"):
        if hasattr(dummy_loader, name):
            patches.replace(dummy_loader, name, forget)
    # One moves a weight within raw storage, and DeepGEMM's only lays scales out for its kernels.
    for module, name, stand_in in (
        (utils, "_in_own_storage", lambda old, new, **_: new),
        (fp8_utils, "transform_sf_into_required_layout", lambda sf, **_: sf),
    ):
        if hasattr(module, name):
            patches.replace(module, name, stand_in)


def _groups_without_transport(patches: Patches) -> None:
    """vLLM's groups on the fake process group, with no NCCL, gloo or shared memory."""

    def without_transport(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        off = {"use_device_communicator": False, "use_message_queue_broadcaster": False}
        stock(*args, **{**kwargs, **off})
        if args[0].unique_name.startswith("ep"):
            args[0].device_communicator = _experts_communicator(args[0])

    def join_world(*args: Any, **kwargs: Any) -> None:
        ranks = list(range(dist.get_world_size()))
        parallel_state._WORLD = parallel_state.init_world_group(ranks, 0, "fake")
        parallel_state._NODE_COUNT = 1

    patches.wrap(parallel_state.GroupCoordinator, "__init__", without_transport)
    patches.wrap(dist, "new_group", lambda stock, ranks, **_: stock(ranks, backend="fake"))
    patches.replace(gpu_worker, "init_distributed_environment", join_world)
    patches.replace(torch.cuda, "device_count", returns(dist.get_world_size()))


def _experts_communicator(group: Any) -> SimpleNamespace:
    """Experts exchange their tokens inside vLLM's op, so only its sizes are asked for."""
    manager = SimpleNamespace(
        world_size=group.world_size, rank=group.rank_in_group, support_fault_tolerance=False
    )
    return SimpleNamespace(
        all2all_manager=manager, prepare_communication_buffer_for_model=returns(None)
    )


def _replicas_have_the_same_batch(patches: Patches, replica: int) -> None:
    """Each replica fills its own column of a table, and they sum the tables."""

    def all_reduce(table: torch.Tensor, **kwargs: Any) -> None:
        own = values.known(table) if table.is_cuda else table
        assert own is not None
        filled = own[..., replica : replica + 1].expand_as(own).clone()
        dist.all_reduce(table, **kwargs)
        values.keep(table, filled, invented=False) if table.is_cuda else table.copy_(filled)

    summing = SimpleNamespace(**vars(dist) | {"all_reduce": all_reduce})
    for runner in ("vllm.v1.worker", "vllm.v1.worker.gpu"):  # A release has one or both.
        if find_spec(runner) and find_spec(f"{runner}.dp_utils"):
            module = import_module(f"{runner}.dp_utils")
            if hasattr(module, "should_skip_dp_coordination"):  # vLLM then fills the table itself.
                patches.replace(module, "should_skip_dp_coordination", returns(True))
            else:
                patches.replace(module, "dist", summing)


def _no_processor(patches: Patches) -> None:
    """A multimodal model's processor only sizes the budget for images, of which a step has none."""
    registry, one_image = type(MULTIMODAL_REGISTRY), {"image": 1}
    if budget := sys.modules.get("vllm.multimodal.encoder_budget"):
        limits = SimpleNamespace(supported_mm_limits=one_image, allowed_mm_limits=one_image)
        patches.replace(registry, "create_processor", returns(SimpleNamespace(info=limits)))
        patches.replace(budget, "get_mm_max_toks_per_item", returns(one_image))
    else:
        for name in ("get_mm_limits_per_prompt", "get_max_tokens_per_item_by_modality"):
            patches.replace(registry, name, returns(one_image))


def _ops_without_fake_kernels(patches: Patches) -> None:
    def scheduler_metadata(batch: int, *args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.empty(batch + 1, dtype=torch.int32, device="cuda")

    for library, name, stand_in in (
        ("_C", "weak_ref_tensor", torch.Tensor.detach),
        ("_C", "get_cuda_view_from_cpu_tensor", torch.Tensor.cuda),
        ("_vllm_fa3_C", "get_scheduler_metadata", scheduler_metadata),
    ):
        if hasattr(namespace := getattr(torch.ops, library), name):
            patches.replace(namespace, name, stand_in)


def _no_flashinfer_kernels(patches: Patches) -> None:
    """FlashInfer would build its kernels, which takes minutes, to plan attention and to sample.

    Only the worker's profiling run takes a top k.
    """
    if not find_spec("flashinfer"):
        return
    patches.replace(import_module("flashinfer.jit.core").JitSpec, "build_and_load", NoOp)

    def sampled(scores: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return scores.new_empty(len(scores), dtype=torch.int32)

    for module in map(import_module, ("flashinfer", "flashinfer.sampling")):
        for name in [x for x in vars(module) if x.startswith(("top_k_", "top_p_"))]:
            if "sampling_from" in name:
                patches.replace(module, name, sampled)
            elif name.endswith(("mask_logits", "renorm_probs")):
                patches.replace(module, name, lambda scores, *_, **__: torch.empty_like(scores))
