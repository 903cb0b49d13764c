"""vLLM's own model, compiled by vLLM's own backend and passes, with no GPU and no weights."""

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
) -> Case:
    """One forward pass over `tokens` tokens, with the world size as the tensor-parallel size.

    `path` is a folder with a `config.json`, `layers` cuts the model short, and `engine` has
    arguments of vLLM's `EngineArgs`.
    """
    for name, number in (("tokens", tokens), ("layers", 1 if layers is None else layers)):
        if type(number) is not int or number < 1:
            raise UsageError(f"{name} must be a whole number from 1, not {number!r}")
    if not isinstance(engine, Mapping | None):
        raise UsageError(f"engine must be a dict of vLLM's engine arguments, not {engine!r}")
    from .forward import forward_pass  # The caller's process needs no torch.

    return forward_pass(env, Path(path), layers, tokens, dict(engine or {}))
