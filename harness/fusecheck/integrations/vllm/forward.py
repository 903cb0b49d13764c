"""Building vLLM's model as its worker does, and calling it as its model runner does."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import unset_fake_temporarily

from ...common.errors import UsageError
from ...common.patches import Patches
from ...targets.described import values
from ...targets.described.tensors import fake_cuda_tensors
from ...targets.interpreter import CannotInterpret
from ...targets.interpreter.tensors import BackedMode
from ...workload import Case, Env
from .loading import import_vllm


def forward_pass(
    env: Env, path: Path, layers: int | None, tokens: int, engine: dict[str, Any]
) -> Case:
    mode = active_fake_mode()
    if mode is None:
        raise UsageError(
            "vLLM's model is only compiled, never run: use a described target, like h100"
        )
    if isinstance(mode, BackedMode):
        raise CannotInterpret("vLLM's ops run only on a GPU")
    with _as_worker(mode):
        import_vllm()
        from vllm.config import set_current_vllm_config
        from vllm.forward_context import set_forward_context

        from .config import engine_config

        config = engine_config(path, layers, tokens, engine, env.world_size)
        with set_current_vllm_config(config):
            _join_groups(env.world_size)
            model = _without_weights(config, env.device)

    def forward(count: int) -> Any:
        with (
            _as_worker(mode),
            torch.inference_mode(),
            set_current_vllm_config(config),
            set_forward_context(None, config, num_tokens=count),
        ):
            ids = torch.empty(count, dtype=torch.int32, device=env.device)
            axes = (3,) if config.model_config.uses_mrope else ()
            positions = torch.empty(*axes, count, dtype=torch.int64, device=env.device)
            return model(input_ids=ids, positions=positions)

    # A worker compiles in its profiling run, at the largest batch.
    most = config.scheduler_config.max_num_batched_tokens
    step = _padded(tokens, config, env.world_size)
    warm_up = [(most,)] if most != step else []
    return Case(forward, (step,), warm_up=warm_up, compile={"disable": True})


def _padded(tokens: int, config: Any, world_size: int) -> int:
    """Sequence parallelism needs equal shards."""
    passes = config.compilation_config.pass_config
    if any(getattr(passes, name, False) for name in ("enable_sp", "enable_sequence_parallelism")):
        return -(-tokens // world_size) * world_size
    return tokens


@contextmanager
def _as_worker(mode: Any) -> Iterator[None]:
    """Host tensors are real, as vLLM's loaders and groups need them."""
    with unset_fake_temporarily(), Patches() as patches:
        fake_cuda_tensors(patches, mode, values.Values())
        os.environ["VLLM_CACHE_ROOT"] = patches.enter_context(tempfile.TemporaryDirectory())
        yield


def _join_groups(world_size: int) -> None:
    """vLLM's groups on the fake process group, with no NCCL, gloo or shared memory."""
    from vllm.distributed import parallel_state as state

    # One process captures several ranks in turn, and each must start with no groups.
    for name, value in list(vars(state).items()):
        if isinstance(value, state.GroupCoordinator):
            setattr(state, name, None)
    state._group_name_counter.clear()

    def without_transport(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        off = {"use_device_communicator": False, "use_message_queue_broadcaster": False}
        stock(*args, **{**kwargs, **off})

    with Patches() as patches:
        patches.wrap(state.GroupCoordinator, "__init__", without_transport)
        patches.wrap(dist, "new_group", lambda stock, ranks, **_: stock(ranks, backend="fake"))
        state._WORLD = state.init_world_group(list(range(world_size)), 0, "fake")
        state._NODE_COUNT = 1
        state.initialize_model_parallel(world_size, backend="fake")


def _without_weights(config: Any, device: torch.device) -> Any:
    from vllm.model_executor.layers import rotary_embedding
    from vllm.model_executor.model_loader import utils as loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    rotary_embedding._ROPE_DICT.clear()  # Its tables belong to an earlier job's fake mode.
    with set_default_torch_dtype(config.model_config.dtype):
        with device:
            model = loader.initialize_model(config).eval()
        # As loaded from a checkpoint. vLLM marks a scale that none has with a negative number.
        values.forget(list(model.parameters()))
        loader.process_weights_after_loading(model, config.model_config, device)
    return model
