"""Keeping only some of a model's layers, and describing those for the price of the whole."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any

import torch

from ...common.errors import UsageError
from ...common.patches import Patches
from ...plan.serving import Attention, Experts, Layer

_NUMBER = re.compile(r"\.(\d+)(?:\.|$)")
_WINDOWS = "sliding_window", "attention_chunk_size"


class Cut:
    """All layers are built, which is quick, and then all but a few of each kind are dropped."""

    def __init__(self, config: Any, at_least: int | None) -> None:
        self._config, self._at_least = config, at_least
        self._whole = config.model_config.hf_text_config.num_hidden_layers
        if at_least and at_least > self._whole:
            raise UsageError(f"the model has only {self._whole} layers")
        self._prefix = ""
        self._kept: dict[int, torch.nn.Module] = {}
        self._stands_for: Mapping[int, int] = {}

    def install(self, patches: Patches) -> None:
        """A model's module imports vLLM's factory of layers by name, before or after this."""
        source = import_module("vllm.model_executor.models.utils")
        stock = source.make_layers

        def make_layers(*args: Any, **kwargs: Any) -> Any:
            return self._cut(*stock(*args, **kwargs), kwargs.get("prefix") or args[2])

        def rebind(old: Callable[..., Any], new: Callable[..., Any]) -> None:
            for module in [*sys.modules.values()]:
                if getattr(module, "__dict__", {}).get("make_layers") is old:
                    vars(module)["make_layers"] = new

        rebind(stock, make_layers)
        patches.callback(rebind, make_layers, stock)

    def _cut(self, start: int, end: int, layers: Any, prefix: str) -> tuple[int, int, Any]:
        if self._kept or len(layers) != self._whole:
            return start, end, layers
        self._prefix = prefix
        self._stands_for = chosen([*map(_kind, layers)], self._at_least or self._whole)
        self._kept = {number: layers[number] for number in self._stands_for}
        for names in vars(self._config.compilation_config).values():
            is_by_layer = isinstance(names, dict | list)
            for name in [x for x in names if self._is_dropped(x)] if is_by_layer else ():
                names.pop(name) if isinstance(names, dict) else names.remove(name)
        return 0, len(self._kept), torch.nn.ModuleList(self._kept.values())

    def _number(self, name: object) -> int | None:
        is_ours = isinstance(name, str) and self._prefix and name.startswith(f"{self._prefix}.")
        found = is_ours and _NUMBER.match(str(name), len(self._prefix))
        return int(found[1]) if found and int(found[1]) < self._whole else None

    def _is_dropped(self, name: object) -> bool:
        return self._number(name) not in (None, *self._kept)

    def weights_left_out(self) -> int:
        """In bytes. Layers share their buffers, such as the table of rotations."""
        return sum(
            (self._stands_for[number] - 1) * _bytes(layer.parameters())
            for number, layer in self._kept.items()
        )

    def cache_bytes(self, specs: Mapping[str, Any], context: int) -> int:
        """What one request takes of the whole model's KV cache."""
        return sum(
            self._stands_for.get(self._number(name), 1) * _cache_of_a_request(spec, context)  # type: ignore[arg-type]
            for name, spec in specs.items()
        )

    def layers(self, specs: Mapping[str, Any]) -> list[Layer]:
        """Without vLLM's factory nothing is cut, and each layer is known by its attention."""
        mixers = self._config.compilation_config.static_forward_context
        if not self._kept:
            return [Layer(1, _attention(mixers[name], spec)) for name, spec in specs.items()]
        own = {self._number(name): _attention(mixers[name], specs[name]) for name in [*specs][::-1]}
        replicas = self._config.parallel_config.data_parallel_size
        return [
            Layer(self._stands_for[number], own.get(number), _experts(layer, replicas))
            for number, layer in self._kept.items()
        ]


def chosen(kinds: Sequence[Hashable], at_least: int) -> dict[int, int]:
    """The layers to keep, each with the number of layers that it stands for.

    A layer is priced from its attention to that of the next, so the last cannot stand for others.
    """
    kept = sorted({*range(at_least), *map(kinds.index, set(kinds))})
    left_out = Counter(kinds) - Counter(kinds[number] for number in kept)
    last = kinds[kept[-1]]
    if left_out[last] and all(kinds[number] != last for number in kept[:-1]):
        kept.append(kinds.index(last, kept[-1] + 1))
        left_out[last] -= 1
    stands_for = dict.fromkeys(kept, 1)
    for number in kept[:-1]:
        stands_for[number] += left_out.pop(kinds[number], 0)
    return stands_for


def _kind(layer: torch.nn.Module) -> Hashable:
    modules = tuple(
        (name, type(x), *(repr(getattr(x, window, None)) for window in _WINDOWS))
        for name, x in layer.named_modules()
    )
    return modules, tuple((x.shape, x.dtype) for x in layer.parameters())


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(x.numel() * x.element_size() for x in tensors)


def _cache_of_a_request(spec: Any, context: int) -> int:
    """A state-space layer has one page, as long as the longest request."""
    window = _window(spec)
    tokens = min(context, window + spec.block_size) if window else context
    return int(-(-tokens // spec.block_size) * spec.page_size_bytes)


def _window(spec: Any) -> int:
    return next(filter(None, (getattr(spec, name, None) for name in _WINDOWS)), 0)


def _attention(module: Any, spec: Any) -> Attention | None:
    if not hasattr(spec, "num_kv_heads"):
        return None
    expanded = getattr(module, "qk_nope_head_dim", 0) + getattr(module, "qk_rope_head_dim", 0)
    sizes = module.num_heads, spec.num_kv_heads, spec.head_size
    return Attention(*sizes, _window(spec), spec.page_size_bytes // spec.block_size, expanded)


def _experts(layer: torch.nn.Module, replicas: int) -> Experts | None:
    parameters = dict(layer.named_parameters())
    weights = [x for name, x in parameters.items() if re.search(r"\.w(13|2)_q?weight$", name)]
    config = next((x.moe_config for x in layer.modules() if hasattr(x, "moe_config")), None)
    if not (weights and config):
        return None
    local, shared = len(weights[0]), (x for name, x in parameters.items() if "shared_exp" in name)
    elements, size = sum(x.numel() for x in weights) // local, _bytes(weights) // local
    routing = local, config.num_experts, config.experts_per_token
    return Experts(*routing, elements, size, _bytes(shared), replicas)
