"""A step of vLLM's own engine, with its scheduler, worker and model runner, and with no GPU."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...common.errors import UsageError
from ...workload import Case, Env


def model(
    env: Env,
    path: str | Path,
    layers: int | None = None,
    tokens: int = 8192,
    engine: Mapping[str, Any] | None = None,
    context: int | None = None,
) -> Case:
    """A prefill of `tokens` tokens, or with `context`, so many requests that decode one each.

    `path` is a folder with a `config.json`, or a model's id on the Hugging Face Hub. `layers` cuts
    the model short, and `engine` has arguments of vLLM's `EngineArgs`.
    """
    numbers = {"tokens": (tokens, 1), "layers": (layers, 1), "context": (context, 2)}
    for name, (number, least) in numbers.items():
        is_left_out = number is None and name != "tokens"
        if not (is_left_out or (type(number) is int and number >= least)):
            raise UsageError(f"{name} must be a whole number from {least}, not {number!r}")
    if not isinstance(engine, Mapping | None):
        raise UsageError(f"engine must be a dict of vLLM's engine arguments, not {engine!r}")
    from .workload import served  # The caller's process needs no torch.

    return served(env, str(path), layers, tokens, context, dict(engine or {}))
