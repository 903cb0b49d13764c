"""Starting vLLM's engine as one rank of a server, and taking steps with it."""

import inspect
import itertools
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any

import torch
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.request import Request

from ...common.errors import UsageError
from ...common.patches import Patches
from ...plan import RankPlan
from ...plan.model import Server
from ...plan.price.serving import layer_starts
from ...plan.serving import Batch, Serving
from ...plan.step import Step
from ...targets.execution.steps import CallSteps
from .compilation import follow_compiler
from .config import capture_only_for, draft_tokens
from .layers import Cut
from .memory import Budget
from .stand_ins import stand_in

_TABLE = 1, 2, 4, 8, 16, 32, 64, 128, 256
_USUAL_CONTEXT = 1024
_TOKEN = 1
"""A described GPU samples this one, so drafts that copy from the prompt are found."""


class Session:
    def __init__(
        self, config: Any, rank: int, layers: int | None, tokens: int, context: int | None
    ) -> None:
        self._config, self._rank, self._cut = config, rank, Cut(config, layers)
        self._drafts, scheduler = draft_tokens(config), config.scheduler_config
        longest = config.model_config.max_model_len - 1 - self._drafts
        prompts = -(-tokens // longest)
        prefill = Batch(prompts, tokens, -(-tokens // prompts))
        self._wanted = Batch(tokens, tokens, context) if context else prefill
        most = min(scheduler.max_num_seqs, scheduler.max_num_batched_tokens // (1 + self._drafts))
        context = context or min(_USUAL_CONTEXT, longest)
        has_table = context > 1 and not rank  # The first rank's table stands for all.
        self._table = [Batch(x, x, context) for x in _TABLE if x <= most and has_table]
        self._names, self._steps = itertools.count(), dict[Batch, Step]()
        self._matches = Counter[str]()

    def run(self, steps: CallSteps, patches: Patches) -> None:
        config, batches = self._config, [*self._table, self._wanted]
        stand_in(patches, config)
        self._cut.install(patches)
        most = config.scheduler_config.max_num_batched_tokens
        self._matches = follow_compiler(patches, steps.graphs, most)
        capture_only_for(config, [x.tokens * n for x in batches for n in (1, 1 + self._drafts)])
        self._budget = Budget(config, self._cut, steps)
        self._core = EngineCore(config, self._executor(steps), False)
        self._layers, self._adapter = self._cut.layers(self._budget.specs), self._load_adapter()
        self._core.scheduler.schedule = partial(self._scheduled, self._core.scheduler.schedule)
        for batch in dict.fromkeys([*filter(self._budget.holds, self._table), self._wanted]):
            self._steps[batch] = self._take_step(batch, steps)

    def _executor(self, steps: CallSteps) -> type:
        """An executor class with one worker, in this process, that poses as the given rank."""
        rank = self._rank % self._config.parallel_config.world_size
        budget, table, wanted = self._budget, self._table, self._wanted

        class OneRank(UniProcExecutor):
            def _distributed_args(self) -> tuple[str, int, int]:
                return "", rank, 0

            def _init_executor(self) -> None:
                with steps.watch.paused():  # Layers that are dropped must take no memory.
                    super()._init_executor()
                self.async_output_thread = None

            def determine_available_memory(self) -> list[int]:
                budget.profile(self.driver_worker.worker)
                return [budget.cache_for([*filter(budget.holds, table), wanted])]

            def collective_rpc(self, method: Any, *args: Any, **kwargs: Any) -> Any:
                """The memory of the cache is counted for the whole model, and not here."""
                with steps.watch.paused() if method == "initialize_from_config" else nullcontext():
                    return super().collective_rpc(method, *args, **kwargs)

        return OneRank

    def _load_adapter(self) -> LoRARequest | None:
        """All requests use one adapter of the largest rank."""
        if not self._config.lora_config:
            return None
        adapter = LoRARequest("adapter", 1, "none")
        runner = self._core.model_executor.driver_worker.worker.model_runner
        runner.lora_manager.add_dummy_lora(adapter, self._config.lora_config.max_lora_rank)
        return adapter

    def _scheduled(self, stock: Callable[..., Any], *args: Any) -> Any:
        output = stock(*args)
        self._tokens_by_request = output.num_scheduled_tokens
        return output

    def _take_step(self, batch: Batch, steps: CallSteps) -> Step:
        """Requests that decode begin as if all but the end of their prompts were in the cache."""
        if batch.is_decode:
            requests = [self._add(batch.context - 1, 1) for _ in range(batch.requests)]
            self._run_engine()
        else:
            lengths = ((batch.tokens + n) // batch.requests for n in range(batch.requests))
            requests = [self._add(length, length) for length in lengths]
        steps.end_call(counts=False)
        self._run_engine()
        step, found = steps.end_call(counts=batch == self._wanted), self._tokens_by_request
        self._core.abort_requests(requests)
        self._run_engine()
        if len(found) < batch.requests or sum(found.values()) < batch.tokens:
            taken = f"{sum(found.values())} tokens of {len(found)} requests"
            raise UsageError(f"vLLM's scheduler takes only {taken} into a step, not {batch.tokens}")
        ran = replace(batch, tokens=sum(found.values()))
        step.serving = Serving(ran, self._layers, bool(self._core.async_scheduling))
        self._budget.make_whole(step, batch)
        return step

    def _add(self, length: int, uncached: int) -> str:
        name = str(next(self._names))
        arguments = {
            "request_id": name,
            "prompt_token_ids": [_TOKEN] * length,
            "sampling_params": SamplingParams(max_tokens=64 + 4 * self._drafts, ignore_eos=True),
            "pooling_params": None,
            "eos_token_id": None,
            "lora_request": self._adapter,
            "cache_salt": name,  # So that no request finds another's prefix.
            "block_hasher": self._core.request_block_hasher,
        }
        known = inspect.signature(Request).parameters
        request = Request(**{key: value for key, value in arguments.items() if key in known})
        if cached := length - uncached:  # As vLLM does for a prefix that another server has sent.
            self._core.scheduler.kv_cache_manager.allocate_slots(request, cached)
            request.num_computed_tokens = cached
        self._core.add_request(request)
        return name

    def _run_engine(self) -> None:
        with torch.inference_mode():
            self._core.post_step(self._core.step()[1])

    def complete(self, plan: RankPlan) -> None:
        assert plan.step and plan.step.serving
        for event in plan.step.events:
            if event.graph is not None and event.is_replayed:
                plan.graphs[event.graph].cuda_graphs = 1
        found = len(layer_starts([*plan.launched()], len(self._layers)))
        if found < len(self._layers) and any(layer.stands_for > 1 for layer in self._layers):
            raise UsageError("cannot tell this model's layers apart in a step: give no `layers`")
        batches = [self._steps[batch] for batch in self._table if batch in self._steps]
        engine, left = f"vllm {metadata.version('vllm')}", self._budget.left
        context = self._table[0].context if self._table else self._wanted.context
        room = max(0, left) * context // max(1, self._cut.cache_bytes(self._budget.specs, context))
        plan.server = Server(engine, dict(self._matches), left, room, batches)
