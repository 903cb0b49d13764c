"""A rank's output, in bounded memory."""

import os

_KEPT = 256 * 1024


class Output:
    """Keeps the start and the end of what arrives on a pipe."""

    def __init__(self, pipe: int) -> None:
        self.pipe, self.open = pipe, True
        os.set_blocking(pipe, False)
        self._head, self._tail, self._total = b"", b"", 0

    def fileno(self) -> int:
        return self.pipe

    def drain(self) -> None:
        for _ in range(64):  # Bounded, so that an endless printer cannot keep us here.
            try:
                chunk = os.read(self.pipe, 1 << 16)
            except BlockingIOError:
                return
            if not chunk:
                self.open = False
                return
            self._total += len(chunk)
            room = _KEPT - len(self._head)
            self._head, self._tail = self._head + chunk[:room], (self._tail + chunk[room:])[-_KEPT:]

    def take(self) -> tuple[str, int]:
        """The text since the last call, and its size before it was cut."""
        self.drain()
        dropped = self._total - len(self._head) - len(self._tail)
        gap = f"\n[{dropped:,} bytes left out]\n".encode() if dropped else b""
        text, total = (self._head + gap + self._tail).decode(errors="replace"), self._total
        self._head, self._tail, self._total = b"", b"", 0
        return text, total
