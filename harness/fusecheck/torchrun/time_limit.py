"""A limit that holds whatever a rank is stuck in. This file is also the process that keeps it.

A thread of the rank's own would need the GIL, which a call into C++ may never give back.
"""

import faulthandler
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_DUMP_STACK = signal.SIGRTMIN + 7


class HardLimit:
    def __init__(self) -> None:
        # faulthandler writes word by word, so on stderr the ranks' stacks would be interleaved.
        with tempfile.TemporaryFile() as file:
            stack = os.dup(file.fileno())
        faulthandler.register(_DUMP_STACK, stack)
        # The watchdog inherits stderr while pytest does not capture it.
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(stack)],
            pass_fds=[stack],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
        )

    def set(self, seconds: float | None, message: str = "") -> None:
        """Unless it is set again by then, print `message` and this process's stack, and kill it."""
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps([seconds, message]).encode() + b"\n")

    @contextmanager
    def of(self, seconds: float, message: str) -> Iterator[None]:
        self.set(seconds, message)
        try:
            yield
        finally:
            self.set(None)


def _keep_limit(rank_process: int, stack: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    seconds, message = None, ""
    with open(0, "rb", buffering=0) as orders:
        while select.select([orders], [], [], seconds and min(seconds, 1e8))[0]:
            if not (order := orders.readline()):
                return
            seconds, message = json.loads(order)
    if os.getppid() == rank_process:
        print(message, file=sys.stderr, flush=True)
        os.kill(rank_process, _DUMP_STACK)
        time.sleep(1)
        os.write(2, os.pread(stack, os.fstat(stack).st_size, 0))
        os.kill(rank_process, signal.SIGKILL)


if __name__ == "__main__":
    _keep_limit(*map(int, sys.argv[1:]))
