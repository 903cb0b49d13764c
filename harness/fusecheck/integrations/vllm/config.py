"""vLLM's configuration, from a model's folder and the user's engine arguments."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from ...common.errors import UsageError, suggest

_LAYER_LISTS = ("layer_types", "mlp_layer_types")


def engine_config(
    path: Path, layers: int | None, tokens: int, engine: dict[str, Any], world_size: int
) -> Any:
    if not (path / "config.json").is_file():
        raise UsageError(f"there is no config.json in {str(path)!r}: give the model's folder")
    known = {field.name for field in dataclasses.fields(EngineArgs)}
    ours = {
        "model": str(path.resolve()),
        "tensor_parallel_size": world_size,
        "pipeline_parallel_size": 1,
        "data_parallel_size": 1,
        "enforce_eager": False,
    }
    for name, value in engine.items():
        if name not in known:
            raise UsageError(f"vLLM has no engine argument {name!r}{suggest(name, known)}")
        if name in ours and value != ours[name]:
            raise UsageError(
                f"the engine argument {name} must be {ours[name]!r} here, not {value!r}"
            )
    most = engine.get("max_num_batched_tokens") or tokens
    if most < tokens:
        raise UsageError(f"{tokens} tokens are more than max_num_batched_tokens, which is {most}")
    defaults = {
        "max_num_batched_tokens": most,
        "max_num_seqs": min(most, 1024),
        "skip_tokenizer_init": True,
        "distributed_executor_backend": "mp",  # Never started; naming it avoids a search for Ray.
        # vLLM 0.11 refuses its own default of 4 GiB for each rank on a small host.
        **({"swap_space": 0} if "swap_space" in known else {}),
    }
    arguments = {**defaults, **copy.deepcopy(engine), **ours, "load_format": "dummy"}
    if layers is not None:
        arguments["hf_overrides"] = _CutShort(layers, arguments.get("hf_overrides") or {})
    try:
        config = EngineArgs(**arguments).create_engine_config()
    except (ValueError, TypeError, OSError) as error:
        raise UsageError(f"vLLM refuses {path} with these engine arguments: {error}") from None
    inductor = config.compilation_config.inductor_compile_config
    inductor["benchmark_combo_kernel"] = False  # vLLM times each combo kernel before keeping it.
    return config


@dataclasses.dataclass
class _CutShort:
    """Applies the user's `hf_overrides`, and keeps the model's first layers."""

    layers: int
    overrides: Any

    def __call__(self, config: Any) -> Any:
        if callable(self.overrides):
            config = self.overrides(config)
        else:
            config.update(self.overrides)
        text = config.get_text_config()
        # vLLM first calls this with a blank config, to learn the model's type.
        if self.layers > getattr(text, "num_hidden_layers", self.layers):
            raise UsageError(f"the model has only {text.num_hidden_layers} layers")
        text.num_hidden_layers = self.layers
        for name in _LAYER_LISTS:
            if kinds := getattr(text, name, None):
                setattr(text, name, kinds[: self.layers])
        return config
