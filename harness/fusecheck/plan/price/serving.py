"""A server's step as the whole model runs it, with attention and experts at the batch's sizes."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from ...costs.machine import Machine
from ..launch import SYNCS, Launch
from ..serving import Attention, Batch, Experts, Serving
from . import attention, collectives, matmuls
from .demand import fitted
from .launches import ATTENTION, MATMULS, ROUGH_ERROR, Price
from .queue import Queued

_MIXES_TOKENS = re.compile(
    r"unified_(mla_)?attention|mamba_mixer|short_conv|(linear|gdn|kda)_attention"
)
_WRITES_CACHE = re.compile(r"kv_cache_update")
_CACHE_WRITE_MICROSECONDS, _ROUTING_MICROSECONDS = 2.5, 20.0
"""The times of the small kernels inside vLLM's ops. Neither is measured."""


def layer_starts(launches: Sequence[Launch], layers: int) -> list[int]:
    """The position of each layer's attention. A draft model's come after them."""
    return [at for at, x in enumerate(launches) if _MIXES_TOKENS.match(x.ops[0])][:layers]


def as_served(queue: Sequence[Queued], serving: Serving, machine: Machine) -> list[Queued]:
    """The queue of the whole model, with each layer repeated for those that it stands for.

    A layer is taken to reach from its attention to that of the next.
    """
    starts = layer_starts([x.launch for x in queue], len(serving.layers))
    writes_apart = any(_WRITES_CACHE.search(x.launch.ops[0]) for x in queue)
    served: list[Queued] = []
    places: list[int] = []
    for number, (start, end) in enumerate(zip([0, *starts], [*starts, len(queue)], strict=True)):
        stretch, times = [*queue[start:end]], 1
        if number:
            layer = serving.layers[number - 1]
            times = layer.stands_for if len(starts) == len(serving.layers) else 1
            for at, x in enumerate(stretch):
                if layer.attention and x.launch.ops[0].startswith("unified") and not at:
                    price = _attention(layer.attention, serving.batch, machine, writes_apart)
                elif layer.experts and x.launch.ops[0].startswith("moe_forward"):
                    price = _experts(layer.experts, serving.batch, machine, x.launch)
                else:
                    continue
                stretch[at] = x if x.price.is_users else replace(x, price=price)
        for _ in range(times):
            places[start:] = range(len(served), len(served) + len(stretch))
            served += (replace(x, waits=[places[at] for at in x.waits]) for x in stretch)
    return [*map(_without_blocking, served)] if serving.schedules_ahead else served


def _without_blocking(x: Queued) -> Queued:
    """Drop the wait for a step's tokens, which the engine makes after issuing the next step."""
    if x.launch.ops != ["event_synchronize"]:
        return x
    traits = [trait for trait in x.launch.traits if trait != SYNCS]
    return replace(x, launch=replace(x.launch, traits=traits))


def _attention(layer: Attention, batch: Batch, machine: Machine, writes_apart: bool) -> Price:
    queries, keys = math.ceil(batch.tokens / batch.requests), batch.context
    heads, key_heads, head = layer.heads, layer.key_heads, layer.head
    if layer.prefill_head and not batch.is_decode:
        key_heads, head = heads, layer.prefill_head
    is_windowed = 0 < layer.window < keys
    keys = layer.window if is_windowed else keys
    sizes = batch.requests, heads, key_heads, queries, keys, head
    moved = (
        batch.requests * max(keys, queries) * layer.cache_bytes + 4 * batch.tokens * heads * head
    )
    demand = attention.demand(attention.Attention(*sizes, not is_windowed), moved, machine)
    written = 3 * batch.tokens * layer.cache_bytes / machine.device.bytes_per_microsecond
    time = demand.microseconds() + (_CACHE_WRITE_MICROSECONDS + written) * (not writes_apart)
    if layer.prefill_head:
        return Price(time, ATTENTION, ROUGH_ERROR, "latent attention, priced as FlashAttention")
    return Price(time, ATTENTION, fitted()["errors"]["attention"])


def _experts(layer: Experts, batch: Batch, machine: Machine, launch: Launch) -> Price:
    """The price of a layer's experts. We assume an even choice, which reads the most weights."""
    tokens, share = batch.tokens * layer.replicas, layer.chosen / layer.everywhere
    used = layer.local * (1 - (1 - share) ** tokens)
    rows, side = max(1, round(tokens * share * layer.local / used)), math.isqrt(layer.elements)
    precision = "bf16" if layer.bytes >= 2 * layer.elements else "fp8"
    sizes = math.ceil(used), rows, side, side
    moved = used * (layer.bytes + 8 * rows * side)
    time = matmuls.demand(precision, sizes, moved, machine).microseconds() + _ROUTING_MICROSECONDS
    if "shared" in launch.ops[0] and layer.shared_bytes:
        side = math.isqrt(layer.shared_bytes * layer.elements // layer.bytes)
        sizes = 1, batch.tokens, side, side
        time += matmuls.demand(precision, sizes, layer.shared_bytes, machine).microseconds()
    hidden = launch.operands[0].shape[-1:] if launch.operands else []
    whole, nodes = 2 * tokens * math.prod(hidden), [min(8, layer.replicas)]
    kinds = ("all_gather", "reduce_scatter") if layer.replicas > 1 else ()
    exchange = sum(collectives.time_of(kind, whole, machine, nodes) for kind in kinds)
    guess = "the experts, which tokens are taken to choose evenly"
    return Price(time + exchange, MATMULS, ROUGH_ERROR, guess, exchange)
