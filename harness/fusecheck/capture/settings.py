"""The Inductor options, graph passes and fixes under which a rank compiles."""

import ast
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch._inductor import config

from ..plan.model import Settings
from ..scheduler.activation import switch

_BOOKKEEPING = "cache", "compile_threads", "trace.", "worker_"
"""Parts of the names of options that decide nothing about the code."""


def add_current(settings: Settings) -> None:
    for name, entry in config._config.items():
        is_own = entry.alias is None and not getattr(entry, "deprecated", False)
        if is_own and not holds_passes(name) and not any(x in name for x in _BOOKKEEPING):
            value, default = _as_text(getattr(config, name, None)), _as_text(entry.default)
            if value != default:
                settings.options[name], settings.defaults[name] = value, default
    names = (name for _, _, name in current_passes())
    settings.passes[:] = dict.fromkeys([*settings.passes, *names])
    fixes = (fix.name for fix in switch.current if fix.is_needed())
    settings.fixes[:] = dict.fromkeys([*settings.fixes, *fixes])


def holds_passes(option: str) -> bool:
    return option.endswith("_pass") and "custom" in option


def current_passes() -> Iterator[tuple[str, Any, str]]:
    """Yield each custom pass as the option that holds it, the pass, and a unique name."""
    seen = Counter[str]()
    for option in filter(holds_passes, config._config):
        for each in passes_in(getattr(config, option, None)):
            seen[name := _name_of(each)] += 1
            yield option, each, name if seen[name] == 1 else f"{name} #{seen[name]}"


def passes_in(value: Any) -> list[Any]:
    """The passes in an option's value. A manager, such as vLLM's, keeps them in `passes`."""
    held = getattr(value, "passes", value)
    return [*held] if isinstance(held, list | tuple) else [value] * callable(value)


def _name_of(value: Any) -> str:
    function = getattr(value, "func", value)
    return str(getattr(function, "__name__", type(function).__name__))


def _as_text(value: Any) -> str:
    """An option's value as a literal, or else by name, since its `repr` would hold an address."""
    try:
        ast.literal_eval(text := repr(value))
    except (ValueError, SyntaxError):
        parts = value if isinstance(value, list | tuple) else [value]
        return f"<{', '.join(x if isinstance(x, str) else _name_of(x) for x in parts)}>"
    return text
