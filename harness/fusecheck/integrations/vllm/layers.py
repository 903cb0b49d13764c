"""Keeping only some of a model's layers, and describing those for the price of the whole."""

import copy
import re
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any

import torch

from ...common.errors import UsageError
from ...common.patches import Patches, arguments_of
from ...plan.serving import Attention, Experts, Layer

_NUMBER = re.compile(r"(?:^|\.)(\d+)(?:\.|$)")
_WINDOWS = "sliding_window", "attention_chunk_size"
_kinds_by_model: dict[Hashable, list[int]] = {}


class Cut:
    """All layers are first built only to learn their kinds, and then a few of each are kept."""

    def __init__(self, config: Any, at_least: int | None) -> None:
        self._config, self._at_least = config, at_least
        self._whole = config.model_config.hf_text_config.num_hidden_layers
        if at_least and at_least > self._whole:
            raise UsageError(f"the model has only {self._whole} layers")
        self._prefix, self._built = "", self._whole
        self._kept: dict[int, torch.nn.Module] = {}
        self._stands_for: Mapping[int, int] = {}

    def install(self, patches: Patches) -> None:
        if self._config.model_config.using_transformers_backend():
            self._cut_config()
        else:
            self._wrap_factory(patches)

    def _cut_config(self) -> None:
        """transformers builds its own layers, and lists their kinds in the config."""
        model = self._config.model_config
        text = model.hf_text_config
        lists = {k: x for k, x in vars(text).items() if type(x) is list and len(x) == self._whole}
        kinds = [repr([x[number] for x in lists.values()]) for number in range(self._whole)]
        kept = chosen(kinds, self._at_least or self._whole)
        vars(text).update({name: [x[number] for number in kept] for name, x in lists.items()})
        text.num_hidden_layers = self._built = len(kept)
        self._stands_for = dict(enumerate(kept.values()))
        if hasattr(model, "model_arch_config"):
            model.model_arch_config = model.get_model_arch_config()

    def find_layers(self, model: torch.nn.Module) -> None:
        """Find the layers of a cut config: the list of that length with the most weights."""
        if self._stands_for and not self._kept:
            lists = (x for x in model.modules() if isinstance(x, torch.nn.ModuleList))
            fitting = (x for x in lists if len(x) == self._built)
            self._kept = dict(enumerate(max(fitting, key=lambda x: _bytes(x.parameters()))))

    def _wrap_factory(self, patches: Patches) -> None:
        """A model's module imports vLLM's factory of layers by name, before or after this."""
        source = import_module("vllm.model_executor.models.utils")
        stock = source.make_layers

        def make_layers(*args: Any, **kwargs: Any) -> Any:
            count, build, prefix = [*arguments_of(stock, args, kwargs).values()][:3]
            if self._kept or count != self._whole:
                return stock(*args, **kwargs)
            self._prefix, self._stands_for = prefix, self._choose(build, prefix)
            self._kept = {number: build(prefix=f"{prefix}.{number}") for number in self._stands_for}
            return 0, len(self._kept), torch.nn.ModuleList(self._kept.values())

        def rebind(old: Callable[..., Any], new: Callable[..., Any]) -> None:
            for module in [*sys.modules.values()]:
                if getattr(module, "__dict__", {}).get("make_layers") is old:
                    vars(module)["make_layers"] = new

        rebind(stock, make_layers)
        patches.callback(rebind, make_layers, stock)

    def _choose(self, build: Callable[..., torch.nn.Module], prefix: str) -> dict[int, int]:
        if self._at_least in (None, self._whole):
            return dict.fromkeys(range(self._whole), 1)
        model = self._config.model_config
        key = model.hf_config.to_json_string(), model.quantization, model.disable_sliding_window
        if key not in _kinds_by_model:  # One process captures several ranks.
            _kinds_by_model[key] = self._kinds(build, prefix)
        return chosen(_kinds_by_model[key], self._at_least or 1)

    def _kinds(self, build: Callable[..., torch.nn.Module], prefix: str) -> list[int]:
        # A layer enters itself in vLLM's tables as it is built.
        tables = vars(self._config.compilation_config).values()
        before = [(table, copy.copy(table)) for table in tables if isinstance(table, dict | list)]
        kinds = [_kind(build(prefix=f"{prefix}.{number}")) for number in range(self._whole)]
        for table, entries in before:
            table.clear()
            table.update(entries) if isinstance(table, dict) else table.extend(entries)
        return [*map(kinds.index, kinds)]

    def _number(self, name: str) -> int:
        """-1 for what is in none of the model's layers, such as a draft model's attention."""
        found = name.startswith(self._prefix) and _NUMBER.search(name, len(self._prefix))
        return int(found[1]) if found and int(found[1]) in self._kept else -1

    def weights_left_out(self) -> int:
        """The bytes of the dropped layers' weights.

        Buffers, such as rotation tables, are shared.
        """
        return sum(
            (self._stands_for[number] - 1) * _bytes(layer.parameters())
            for number, layer in self._kept.items()
        )

    def cache_bytes(self, specs: Mapping[str, Any], context: int) -> int:
        """What one request takes of the whole model's KV cache."""
        mixers = self._config.compilation_config.static_forward_context
        return sum(
            self._stands_for.get(self._number(name), 1)
            * _cache_of_a_request(spec, _window(mixers.get(name)), context)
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


def _kind(layer: torch.nn.Module) -> object:
    modules = tuple(
        (name, type(x), *(repr(getattr(x, window, None)) for window in _WINDOWS))
        for name, x in layer.named_modules()
    )
    return modules, tuple((x.shape, x.dtype) for x in layer.parameters())


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(x.numel() * x.element_size() for x in tensors)


def _cache_of_a_request(spec: Any, window: int, context: int) -> int:
    """A state-space layer has one page, as long as the longest request."""
    tokens = min(context, window + spec.block_size) if window else context
    return int(-(-tokens // spec.block_size) * spec.page_size_bytes)


def _window(module: Any) -> int:
    return next(filter(None, (getattr(module, name, None) for name in _WINDOWS)), 0)


def _attention(module: Any, spec: Any) -> Attention | None:
    if not hasattr(spec, "num_kv_heads"):
        return None
    expanded = getattr(module, "qk_nope_head_dim", 0) + getattr(module, "qk_rope_head_dim", 0)
    sizes = module.num_heads, spec.num_kv_heads, spec.head_size
    return Attention(*sizes, _window(module), spec.page_size_bytes // spec.block_size, expanded)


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
