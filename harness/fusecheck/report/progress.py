"""Showing that long work is going on. It goes to standard error, so output stays clean."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_QUIET_SECONDS, _LOG_SECONDS = 1.0, 30.0


@contextmanager
def progress(what: str) -> Iterator[None]:
    """A line that counts the seconds on a terminal; in a log, a line now and then."""
    finished, start, terminal = threading.Event(), time.monotonic(), sys.stderr.isatty()

    def tick() -> None:
        while not finished.wait(_QUIET_SECONDS if terminal else _LOG_SECONDS):
            line = f"{what} ({time.monotonic() - start:.0f} s)"
            print(
                f"\x1b[K{line}" if terminal else line,
                end="\r" if terminal else "\n",
                file=sys.stderr,
            )

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        finished.set()
        ticker.join()
        if terminal:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
