"""Torch's process-wide settings: checking a user's options, and undoing a test's changes."""

import copy
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
import torch._inductor.utils
import torch.fx.experimental._config
from torch.utils._config_module import ConfigModule

from ...common.errors import UsageError, suggest

_CONFIGS = (
    torch._inductor.config,
    torch._dynamo.config,
    torch._functorch.config,
    torch.fx.experimental._config,
    torch.compiler.config,
)
_cuda = torch.backends.cuda


def _matmul_precision() -> tuple[str, str | None]:
    """From 2.9 there are two ways to set it, and the older raises when they disagree."""
    newer = getattr(_cuda.matmul, "fp32_precision", None)
    try:
        return torch.get_float32_matmul_precision(), newer
    except RuntimeError:
        return "highest", newer


def _set_matmul_precision(precision: tuple[str, str | None]) -> None:
    torch.set_float32_matmul_precision(precision[0])
    if precision[1] is not None:
        _cuda.matmul.fp32_precision = precision[1]


_SWITCHES: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "device": (
        lambda: getattr(getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", 0), "device", None),
        torch.set_default_device,
    ),
    "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
    "anomaly": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "deterministic": (
        torch.are_deterministic_algorithms_enabled,
        torch.use_deterministic_algorithms,
    ),
    "matmul": (_matmul_precision, _set_matmul_precision),
    **{
        f"{name} attention": (
            getattr(_cuda, f"{name}_sdp_enabled"),
            getattr(_cuda, f"enable_{name}_sdp"),
        )
        for name in ("flash", "mem_efficient", "math", "cudnn")
    },
    **{
        f"{device} autocast": (
            partial(torch.is_autocast_enabled, device),
            partial(torch.set_autocast_enabled, device),
        )
        for device in ("cpu", "cuda")
    },
    **{
        name: (partial(getattr, owner, name), partial(setattr, owner, name))
        for owner, name in (
            (torch.backends.cudnn, "benchmark"),
            (torch.backends.cudnn, "enabled"),
            (_cuda.matmul, "allow_fp16_reduced_precision_reduction"),
            (_cuda.matmul, "allow_bf16_reduced_precision_reduction"),
        )
    },
}
if _wrapper := getattr(torch._inductor.utils, "_unstable_customized_partition_wrapper", None):
    _SWITCHES["partition wrapper"] = (
        partial(getattr, _wrapper, "wrapper"),
        partial(setattr, _wrapper, "wrapper"),
    )

Settings = dict[tuple[Any, str], Any]


def checked_options(config: ConfigModule, options: Mapping[str, Any], what: str) -> dict[str, Any]:
    options = {str(name).replace("-", "_"): value for name, value in options.items()}
    for name, value in options.items():
        if name not in config._config:
            raise UsageError(f"{what} has no option {name!r}{suggest(name, config._config)}")
        expected = config.get_type(name)
        accepted = {bool: (bool, int), int: (int,), float: (int, float), str: (str,)}.get(expected)
        if accepted and value is not None and not isinstance(value, accepted):
            raise UsageError(f"{what}'s option {name} takes a {expected.__name__}, not {value!r}")
    return options


def current() -> Settings:
    settings: Settings = {("switch", name): get() for name, (get, _) in _SWITCHES.items()}
    settings.update({("environment", name): value for name, value in os.environ.items()})
    for config in _CONFIGS:
        for name, entry in config._config.items():
            if entry.alias is None and not getattr(entry, "deprecated", False):
                settings[config.__name__, name] = _copied(getattr(config, name, None))
    return settings


def changes(before: Settings, after: Settings) -> Settings:
    """What turns `before` into `after`."""
    changed = {key: value for key, value in after.items() if not _same(before.get(key), value)}
    return {**dict.fromkeys(before.keys() - after.keys()), **changed}


def apply(settings: Settings) -> None:
    for (owner, name), value in settings.items():
        if owner == "switch":
            _SWITCHES[name][1](value)
        elif owner != "environment":
            setattr(sys.modules[owner], name, _copied(value))
        elif value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def restored() -> Iterator[None]:
    """Start with Dynamo blank, and leave no setting changed."""
    before, folder, path = current(), os.getcwd(), list(sys.path)
    _reset_compiler()
    try:
        yield
    finally:
        apply(changes(current(), before))
        os.chdir(folder)
        sys.path[:] = path
        _reset_compiler()


def seed(value: int) -> None:
    random.seed(value)
    torch.manual_seed(value)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(value)


def _reset_compiler() -> None:
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    torch._dynamo.utils.compilation_time_metrics.clear()
    torch.compiler.set_stance("default")


def _copied(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, list | dict | set) else value


def _same(left: Any, right: Any) -> bool:
    return left is right or (type(left) is type(right) and (left == right) is True)
