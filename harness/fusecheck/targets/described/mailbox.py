"""Messages between the ranks of a program on a described GPU, through a folder. Needs no torch.

A rank that waits says for whom, so that the launcher can start a sender that it had left out.
"""

import json
import time
from contextlib import suppress
from pathlib import Path

from ...common.files import write_atomically


class Mailbox:
    def __init__(self, folder: Path, is_bystander: bool = False) -> None:
        """A bystander, which is a rank that is only traced, sends nothing and waits for nothing."""
        self._folder, self._is_bystander = folder, is_bystander

    def send(self, name: str, content: bytes) -> None:
        if not self._is_bystander:
            write_atomically(self._folder / f"message-{name}", content)

    def receive(self, name: str, sender: int, receiver: int) -> bytes | None:
        """Wait for a message. Returns None if the sender has ended without sending it."""
        message, waiting = self._folder / f"message-{name}", self._folder / f"waiting-{receiver}"
        if not message.exists() and not self._is_bystander:
            write_atomically(waiting, json.dumps([name, sender]))
            while not message.exists() and not self._has_ended(sender):
                time.sleep(0.02)
            waiting.unlink(missing_ok=True)
        return message.read_bytes() if message.exists() else None

    def mark_ended(self, rank: int) -> None:
        (self._folder / f"ended-{rank}").touch()

    def awaited_by(self, rank: int) -> int | None:
        """The rank without whose message this one cannot go on."""
        with suppress(FileNotFoundError):
            name, sender = json.loads((self._folder / f"waiting-{rank}").read_text())
            if not (self._folder / f"message-{name}").exists() and not self._has_ended(sender):
                return int(sender)
        return None

    def _has_ended(self, rank: int) -> bool:
        return (self._folder / f"ended-{rank}").exists()
