"""vLLM's configuration, from a model's folder and the user's engine arguments."""

import copy
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.usage.usage_lib import UsageContext

from ...common.errors import UsageError, suggest

_SERVERS_BATCH = 8192
_NOT_HONOURED = {
    "pipeline_parallel_size": "its stages would have to run side by side",
    "nnodes": "the world size alone decides the nodes",
    "enable_dbo": "its two threads cannot be recorded",
    "ubatch_size": "its threads cannot be recorded",
    "enable_eplb": "it moves experts by measured loads",
    "enable_elastic_ep": "it needs Ray's running actors",
    "enable_sleep_mode": "it needs the driver's own allocator",
    "cpu_offload_gb": "weights that stay on the host have no price",
    "offload_group_size": "weights that stay on the host have no price",
    "kv_offloading_size": "it needs a running connector",
    "kv_transfer_config": "it needs a running connector",
    "ec_transfer_config": "it needs a running connector",
    "kv_events_config": "it would open a socket",
    "data_parallel_rank": "every rank is captured",
}
"""The arguments that must keep their defaults, each with the reason."""


def engine_config(
    folder: Path, tokens: int, context: int | None, engine: dict[str, Any], world: int, rank: int
) -> Any:
    known = {field.name for field in dataclasses.fields(EngineArgs)}
    replicas = engine.get("data_parallel_size", 1)
    if type(replicas) is not int or replicas < 1 or world % replicas:
        raise UsageError(f"data_parallel_size must divide the world size {world}: {replicas!r}")
    ours = {"model": str(folder), "tensor_parallel_size": world // replicas}
    for name, value in engine.items():
        _check_argument(name, value, known, ours)
    most = engine.get("max_num_batched_tokens") or max(tokens, _SERVERS_BATCH * bool(context))
    if most < tokens:
        raise UsageError(f"{tokens} tokens are more than max_num_batched_tokens, which is {most}")
    defaults = {
        "max_num_batched_tokens": most,
        "max_num_seqs": min(most, max(1024, tokens * bool(context))),
        "distributed_executor_backend": "mp",  # Never started; naming it avoids a search for Ray.
        # vLLM 0.11 refuses its own default of 4 GiB for each rank on a small host.
        **({"swap_space": 0} if "swap_space" in known else {}),
    }
    # None of these changes a step of text tokens.
    without_files = {"load_format": "dummy", "skip_tokenizer_init": True, "skip_mm_profiling": True}
    arguments = {**defaults, **copy.deepcopy(engine), **ours, **without_files}
    try:
        config = EngineArgs(**arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
    except (ValueError, TypeError, OSError, NotImplementedError) as error:
        raise UsageError(f"vLLM refuses {folder} with these engine arguments: {error}") from None
    _check_step(config, tokens, context)
    _place_among_replicas(config.parallel_config, rank // (world // replicas))
    inductor = config.compilation_config.inductor_compile_config
    inductor["benchmark_combo_kernel"] = False  # vLLM times each combo kernel before keeping it.
    return config


def _check_argument(name: str, value: Any, known: set[str], ours: dict[str, Any]) -> None:
    if name not in known:
        raise UsageError(f"vLLM has no engine argument {name!r}{suggest(name, known)}")
    if name in ours and value != ours[name]:
        raise UsageError(f"the engine argument {name} must be {ours[name]!r} here, not {value!r}")
    if name in _NOT_HONOURED and value != getattr(EngineArgs, name, None):
        raise UsageError(f"cannot honour the engine argument {name}: {_NOT_HONOURED[name]}")


def _check_step(config: Any, tokens: int, context: int | None) -> None:
    longest, requests = config.model_config.max_model_len, config.scheduler_config.max_num_seqs
    if config.model_config.runner_type != "generate" or config.model_config.is_encoder_decoder:
        raise UsageError("only a decoder that generates tokens is supported")
    if context and context + draft_tokens(config) >= longest:
        raise UsageError(f"a context of {context} leaves no room in max_model_len, {longest}")
    if context and tokens > requests:
        raise UsageError(f"{tokens} requests are more than max_num_seqs, which is {requests}")


def _place_among_replicas(parallel: Any, replica: int) -> None:
    """Set the replica's rank, as vLLM does when it starts an engine for each replica."""
    parallel.data_parallel_rank, parallel.data_parallel_rank_local = replica, 0
    if hasattr(parallel, "data_parallel_index"):
        parallel.data_parallel_index = replica


def draft_tokens(config: Any) -> int:
    return int(config.speculative_config.num_speculative_tokens) if config.speculative_config else 0


def capture_only_for(config: Any, steps: Iterable[int]) -> None:
    """Each CUDA graph takes a run of the model, so keep those that steps of these sizes replay."""
    compilation, drafts = config.compilation_config, draft_tokens(config)
    if sizes := sorted(compilation.cudagraph_capture_sizes or ()):
        # vLLM rounds each size up to whole requests with their drafts.
        kept = {
            next((x for x in sizes if x >= n - less), sizes[-1])
            for n in steps
            for less in (0, drafts)
        }
        compilation.cudagraph_capture_sizes = sorted({*kept, sizes[-1]})
