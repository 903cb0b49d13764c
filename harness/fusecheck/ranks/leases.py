"""Leasing GPUs among all fusecheck processes on a machine, first come, first served.

A lease is an flock on one file for each device, and a place in the queue is an flock on a ticket,
so the kernel frees both when their holder dies, however it dies.
"""

import fcntl
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..common.errors import FusecheckError
from ..common.files import locked

_POLL_SECONDS = 0.05


class Lease:
    def __init__(self, locks: dict[str, int]) -> None:
        self.devices = tuple(locks)
        self._descriptors = list(locks.values())

    def release(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())


class GpuPool:
    def __init__(self, devices: Sequence[str], folder: Path | None = None) -> None:
        """`devices` are the UUIDs that this process may use; other processes may see others."""
        self.devices = tuple(devices)
        # Not under TMPDIR, which differs between the runs that have to share.
        self._folder = folder or Path(
            os.environ.get("FUSECHECK_LEASE_DIR") or "/tmp/fusecheck-leases"
        )
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FusecheckError(
                f"cannot keep GPU leases ({error}); set FUSECHECK_LEASE_DIR"
            ) from None
        with suppress(PermissionError):
            self._folder.chmod(0o1777)

    def acquire(self, count: int) -> Lease:
        """Wait for `count` devices. They are taken all at once, so waiters cannot deadlock."""
        if not 1 <= count <= len(self.devices):
            raise FusecheckError(f"cannot lease {count} of {len(self.devices)} GPUs")
        with locked(self._folder):
            if lease := self._try(count, None):
                return lease
            ticket = self._folder / f"wait-{time.time_ns():020}-{uuid.uuid4().hex}"
            ticket.write_text("\n".join(self.devices))
            ticket.chmod(0o644)
            place = _lock(ticket)
        try:
            while True:
                time.sleep(_POLL_SECONDS)
                with locked(self._folder):
                    if lease := self._try(count, ticket):
                        return lease
        finally:
            ticket.unlink(missing_ok=True)
            if place is not None:
                os.close(place)

    def is_wanted(self, lease: Lease) -> bool:
        """Whether another process is waiting and could use one of these devices."""
        with locked(self._folder):
            return any(device in lease.devices for device in self._wanted(None))

    def _try(self, count: int, ticket: Path | None) -> Lease | None:
        reserved = set(self._wanted(ticket))
        locks: dict[str, int] = {}
        for device in self.devices:
            if device not in reserved and len(locks) < count:
                descriptor = _lock(self._folder / f"gpu-{device.replace('/', '_')}")
                if descriptor is not None:
                    locks[device] = descriptor
        lease = Lease(locks)
        if len(locks) == count:
            return lease
        lease.release()
        return None

    def _wanted(self, before: Path | None) -> Iterator[str]:
        """The devices of those ahead in the queue."""
        for ticket in sorted(self._folder.glob("wait-*")):
            if ticket == before:
                return
            with suppress(FileNotFoundError, PermissionError):
                devices = ticket.read_text().split("\n")
                if (abandoned := _lock(ticket)) is None:
                    yield from devices
                else:
                    os.close(abandoned)
                    ticket.unlink()


def _lock(path: Path) -> int | None:
    """A descriptor that holds the lock, or None if it is held. Works on other users' files too."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_CREAT)
        os.fchmod(descriptor, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor
