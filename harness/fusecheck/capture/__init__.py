"""From torch's hooks to a Plan's ranks. Only `recorder` and what it needs import Inductor."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name != "Recorder":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .recorder import Recorder

    return Recorder
