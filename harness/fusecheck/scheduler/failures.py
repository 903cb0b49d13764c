"""Which fixes have acted on a graph, which have failed, and telling the user of a failure."""

import os
import threading
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from .registry import BY_NAME, PURPOSES

STRICT_VARIABLE = "FUSECHECK_STRICT"
Error = TypeVar("Error", bound=Exception)


class FixFailed(RuntimeError):
    """Raised in place of the warning if FUSECHECK_STRICT is 1."""


@dataclass
class Attempt:
    """One try at compiling a graph."""

    fired: Counter[str] = field(default_factory=Counter)
    failed: dict[tuple[str, ...], Exception] = field(default_factory=dict)
    """The first error of each fix, or of the fixes that share a pass."""


class _Thread(threading.local):
    attempt: Attempt | None = None


_thread = _Thread()
graphs_changed: Counter[str] = Counter()
"""For each fix, how many graphs it has changed in this process. While tracing, each act counts."""


def is_strict() -> bool:
    return os.environ.get(STRICT_VARIABLE) == "1"


@contextmanager
def attempting() -> Iterator[Attempt]:
    outer, _thread.attempt = _thread.attempt, (attempt := Attempt())
    try:
        yield attempt
    finally:
        _thread.attempt = outer


def fired(fix: str) -> None:
    """A fix calls this with its `__name__` where it departs from stock."""
    (_thread.attempt.fired if _thread.attempt else graphs_changed)[fix.rpartition(".")[2]] += 1


def times_fired(fix: str) -> int:
    """How often the fix has acted in the graph that is being compiled."""
    return _thread.attempt.fired[fix.rpartition(".")[2]] if _thread.attempt else 0


def intended(error: Error) -> Error:
    """Mark an exception as a pass's deliberate answer to torch, so that it counts as no failure."""
    vars(error)["fusecheck_settled"] = True
    return error


def can_go_on(owners: Sequence[str], error: Exception) -> bool:
    """A pass of these fixes has raised. True if its stage should now run without it.

    Within an attempt the graph may be half changed, so the error goes on and the attempt is made
    again. While tracing there is no attempt, and passes only answer questions.
    """
    if isinstance(error, FixFailed) or "fusecheck_settled" in vars(error):
        return False
    attempt = _thread.attempt
    # Among fixes that share a pass, blame the least important, and of those the ones that acted.
    purpose = max((BY_NAME[name].purpose for name in owners), key=PURPOSES.index)
    suspects = [name for name in owners if BY_NAME[name].purpose == purpose]
    culprits = tuple([x for x in suspects if attempt and attempt.fired[x]] or suspects)
    if attempt is None:
        report(culprits, reason_of(error), error)
        return True
    attempt.failed.setdefault(culprits, intended(error))
    return False


def failed_in_this_frame() -> set[str]:
    """The fixes that have failed in this frame.

    A forward and its backward share the set, so that a fix fails and warns once for both.
    """
    from torch._guards import TracingContext

    context = TracingContext.try_get()
    failed: set[str] = vars(context).setdefault("fusecheck_failed", set()) if context else set()
    return failed


def reason_of(cause: Exception) -> str:
    """The error's type and last line, since Triton's errors quote the kernel before the reason."""
    return f"{type(cause).__name__}: {str(cause).strip().rpartition(chr(10))[2]}"


def report(fixes: Sequence[str], reason: str, cause: Exception | None = None) -> None:
    names, it = ", ".join(fixes), "it" if len(fixes) == 1 else "them"
    what = f"{names} failed, so a graph is compiled without {it} ({reason})"
    if is_strict():
        raise FixFailed(what) from cause
    if not (known := failed_in_this_frame()).issuperset(fixes):
        known.update(fixes)
        warnings.warn(f"fusecheck: {what}", stacklevel=2)
