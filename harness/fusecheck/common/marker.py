"""The word with which a program says where its steps end."""

from collections.abc import Callable

on_end: Callable[[], None] | None = None
"""Set while the process is being recorded."""


def end_step() -> None:
    """End a step here. Call it outside compiled code. It does nothing in an ordinary run."""
    if on_end is not None:
        on_end()
