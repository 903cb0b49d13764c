"""Reversible wrapping of torch's functions."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


class Patches(ExitStack):
    """Changes to attributes, undone in reverse order on `close`."""

    def replace(self, owner: Any, name: str, value: Any) -> None:
        inspect.getattr_static(owner, name)  # A missing hook must raise, not be added.
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Route `owner.name(...)` through `wrapper(original, ...)`."""
        found = inspect.getattr_static(owner, name)
        kind = type(found) if isinstance(found, staticmethod | classmethod | property) else None
        original = found.fget if kind is property else found.__func__ if kind else found

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self.replace(owner, name, kind(wrapped) if kind else wrapped)


class Gated(Patches):
    """Its wrappers act only on a thread for which `is_on()`."""

    def __init__(self, is_on: Callable[[], bool]) -> None:
        super().__init__()
        self._is_on = is_on

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        def gated(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return (
                wrapper(original, *args, **kwargs) if self._is_on() else original(*args, **kwargs)
            )

        super().wrap(owner, name, gated)


def returns(value: Any) -> Callable[..., Any]:
    """A stand-in that takes any arguments."""
    return lambda *args, **kwargs: value


def arguments_of(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments by name, defaults included, wherever this release of torch takes them."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments
