"""How a rank's compiler is set up, for workloads and programs alike."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo import convert_frame, eval_frame

from ...common.patches import Patches
from ...plan.settings import FORCED_OPTIONS, OVERRIDES
from ...scheduler import fixed_scheduler
from .overrides import overriding
from .torch_settings import checked_options

# Choices made by timing or from earlier runs cannot be reproduced. A user's options still win.
_INDUCTOR = {"shape_padding": False}
_NO_MEMORY = ("automatic_dynamic_local_pgo", "automatic_dynamic_remote_pgo", "caching_precompile")
# The opposite of either setting would let part of the step run uncompiled, unnoticed.
_NO_FALLBACK = {"suppress_errors": False, "fail_on_recompile_limit_hit": True}
_held: list[tuple[Any, Mapping[str, Any]]] = []


@contextmanager
def inductor_set_up(scheduler: str, options: Mapping[str, Any], *, pinned: bool) -> Iterator[None]:
    """`pinned` is false for a program that is only recorded, and must run as it would alone."""
    config = torch._inductor.config
    overrides = {name: options[name] for name in OVERRIDES if name in options}
    plain = {name: value for name, value in options.items() if name not in overrides}
    asked = checked_options(config, plain | overrides.get(FORCED_OPTIONS, {}), "Inductor")
    with Patches() as patches:
        patches.enter_context(config.patch(_INDUCTOR if pinned else {}))
        patches.enter_context(held(config, asked))
        if scheduler == "fixed":
            patches.enter_context(fixed_scheduler())
        if overrides:
            patches.enter_context(overriding(overrides))
        yield


@contextmanager
def dynamo_set_up(options: Mapping[str, Any], *, pinned: bool) -> Iterator[None]:
    config = torch._dynamo.config
    ours = {**dict.fromkeys(_NO_MEMORY, False), **_NO_FALLBACK} if pinned else {}
    settings = {name: value for name, value in ours.items() if name in config._config}
    settings |= checked_options(config, options, "Dynamo")
    with held(config, settings):
        yield


@contextmanager
def held(config: Any, settings: Mapping[str, Any]) -> Iterator[None]:
    """The user's code runs after us, and may assign these options itself. An inner block wins."""

    def set_again(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for each, values in _held:
            for name, value in values.items():
                setattr(each, name, value)
        return stock(*args, **kwargs)

    with config.patch(settings), Patches() as patches:
        if not _held:
            patches.wrap(convert_frame.ConvertFrameAssert, "__call__", set_again)
            patches.wrap(eval_frame, "check_for_incompatible_configs", set_again)
        _held.append((config, settings))
        patches.callback(_held.pop)
        yield
