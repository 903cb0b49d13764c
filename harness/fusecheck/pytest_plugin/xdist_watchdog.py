"""Ending an xdist worker's ranks as soon as the main pytest process stops or dies.

A busy worker would notice only many seconds later. So it holds a connection to a socket on which
the main process listens, and the kernel breaks that connection however the process ends.
"""

import socket
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pytest

_KEY = "fusecheck_controller"


class Controller:
    def __init__(self) -> None:
        self._address = f"fusecheck-{uuid.uuid4().hex}"
        self._listener: socket.socket | None = None

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if self._listener is None:
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind(f"\0{self._address}")
            self._listener.listen(socket.SOMAXCONN)
        node.workerinput[_KEY] = self._address

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if self._listener is not None:
            self._listener.close()


def watch_controller(config: pytest.Config, on_loss: Callable[[], None]) -> None:
    link = socket.socket(socket.AF_UNIX)
    try:
        link.connect(f"\0{getattr(config, 'workerinput', {})[_KEY]}")
    except (KeyError, OSError):  # Not a worker, or one on another machine.
        link.close()
        return

    def watch() -> None:
        with link, suppress(OSError):
            link.recv(1)
        on_loss()

    threading.Thread(target=watch, daemon=True).start()
