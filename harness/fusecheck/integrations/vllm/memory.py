"""The memory of the whole model, and what that leaves for the KV cache."""

from collections.abc import Iterable
from typing import Any

import torch

from ...capture.memory.ledger import PARAMETERS
from ...capture.step import ops
from ...plan.serving import Batch
from ...plan.step import Held, Step
from ...targets.execution.steps import CallSteps
from .config import draft_tokens
from .layers import Cut

KV_CACHE = "KV cache"
_SPARE_TOKENS = 256


class Budget:
    def __init__(self, config: Any, cut: Cut, steps: CallSteps) -> None:
        self._config, self._cut, self._steps = config, cut, steps
        self.specs: dict[str, Any] = {}
        """vLLM's description of each built layer's cache."""
        self.left = 0
        """The bytes that a server gives to its KV cache."""

    def profile(self, worker: Any) -> None:
        """As the worker does: the largest batch runs once, and the cache gets the rest."""
        runner, watch, cache = worker.model_runner, self._steps.watch, self._config.cache_config
        self._cut.find_layers(worker.get_model())
        draft = getattr(getattr(runner, "drafter", None), "model", None)
        models = (x for x in (worker.get_model(), draft) if isinstance(x, torch.nn.Module))
        with watch.paused():
            held = (x for model in models for x in (*model.parameters(), *model.buffers()))
            watch.tape.follow([x for x in held if ops.is_dense(x) and x.is_cuda], 0, None, False)
        with torch.inference_mode():
            runner.profile_run()
        memory = self._steps.end_call(counts=False).memory
        taken = (memory.peak_bytes if memory else 0) + self._cut.weights_left_out()
        self.left = cache.kv_cache_memory_bytes or int(worker.requested_memory) - taken
        if hasattr(worker, "get_kv_cache_spec"):
            self.specs = worker.get_kv_cache_spec()
        else:
            self.specs = {name: x.spec for name, x in worker.get_kv_cache_layer_configs().items()}

    def needed_by(self, batch: Batch) -> int:
        return batch.requests * self._cut.cache_bytes(self.specs, batch.context)

    def holds(self, batch: Batch) -> bool:
        return self.needed_by(batch) <= self.left

    def cache_for(self, batches: Iterable[Batch]) -> int:
        """The KV cache's bytes for the built layers alone, since vLLM lists every block."""
        spare = _SPARE_TOKENS + draft_tokens(self._config)
        longest = Batch(1, 1, self._config.model_config.max_model_len)
        # vLLM gives the pages of all layers one size, and pads groups of them to one length.
        page = max((spec.page_size_bytes for spec in self.specs.values()), default=0)
        block = min((spec.block_size for spec in self.specs.values()), default=1)
        blocks = max(x.requests * ((x.context + spare) // block + 2) for x in (*batches, longest))
        return 2 * len(self.specs) * page * blocks

    def make_whole(self, step: Step, batch: Batch) -> None:
        """Add the layers that were left out, and count the cache as far as the batch needs it."""
        if not (memory := step.memory):
            return
        more = {PARAMETERS: self._cut.weights_left_out(), KV_CACHE: self.needed_by(batch)}
        for kind, size in more.items():
            memory.by_kind[kind] = memory.by_kind.get(kind, 0) + size
            memory.by_line += [Held(kind, size, None)] * bool(size)
        memory.by_kind = dict(sorted(memory.by_kind.items(), key=lambda x: -x[1]))
        memory.by_line.sort(key=lambda held: -held.bytes)
        memory.peak_bytes += sum(more.values())
        memory.reserved_bytes += sum(more.values())
        memory.tensor_bytes += sum(more.values())
        memory.fits = memory.fits and self.holds(batch)
