"""Leaving nothing behind when a run is told to end."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .request import FOLDER_VARIABLE

ENDINGS = signal.SIGTERM, signal.SIGHUP


class _Ended(BaseException):
    pass


@contextmanager
def handling(handlers: dict[signal.Signals, Callable[..., Any]]) -> Iterator[None]:
    """A signal that the caller ignores or handles, as `nohup` does, stays the caller's."""
    is_main = threading.current_thread() is threading.main_thread()
    defaults = signal.SIG_DFL, signal.default_int_handler
    free = [x for x in handlers if is_main and signal.getsignal(x) in defaults]
    before = {number: signal.signal(number, handlers[number]) for number in free}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP still end this process, but only once the block has cleared up."""
    received: list[int] = []

    def unwind(number: int, frame: Any) -> None:
        received.append(number)
        if len(received) == 1:
            raise _Ended

    try:
        with handling(dict.fromkeys(ENDINGS, unwind)):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


def kill_processes_of(folder: Path) -> None:
    """All that record into `folder`, also those that have left their process group."""
    marker = os.fsencode(f"{FOLDER_VARIABLE}={folder}")
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if marker in (process / "environ").read_bytes().split(b"\0"):
                os.kill(int(process.name), signal.SIGKILL)
