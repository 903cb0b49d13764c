"""Leasing GPUs among all fusecheck processes on a machine, first come, first served.

A lease is an flock on one file for each device, and a place in the queue is an flock on a ticket,
so the kernel frees both when their holder dies, however it dies.
"""

import fcntl
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..common.errors import FusecheckError

_POLL_SECONDS = 0.05
_READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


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

    def acquire(self, count: int) -> Lease:
        """Wait for `count` devices. They are taken all at once, so waiters cannot deadlock."""
        if not 1 <= count <= len(self.devices):
            raise FusecheckError(f"cannot lease {count} of {len(self.devices)} GPUs")
        with self._locked() as folder:
            if lease := self._try(folder, count, None):
                return lease
            ticket = f"wait-{time.time_ns():020}-{uuid.uuid4().hex}"
            place = _create(folder, ticket)
            fcntl.flock(place, fcntl.LOCK_EX)
            os.write(place, "\n".join(self.devices).encode())
        try:
            while True:
                time.sleep(_POLL_SECONDS)
                with self._locked() as folder:
                    if lease := self._try(folder, count, ticket):
                        return lease
        finally:
            os.close(place)
            with self._locked() as folder, suppress(FileNotFoundError):
                os.unlink(ticket, dir_fd=folder)

    def is_wanted(self, lease: Lease) -> bool:
        """Whether another process is waiting and could use one of these devices."""
        with self._locked() as folder:
            return any(device in lease.devices for device in _wanted(folder, None))

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """The folder's descriptor. Any user could have put a link at its name, or within it."""
        with ExitStack() as stack:
            try:
                is_new = not os.path.lexists(self._folder)
                if is_new:
                    self._folder.mkdir(parents=True, exist_ok=True)
                folder = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                stack.callback(os.close, folder)
                if is_new and not os.listdir(folder):
                    with suppress(PermissionError):  # Another user's run was faster.
                        os.fchmod(folder, 0o1777)
                fcntl.flock(folder, fcntl.LOCK_EX)
                yield folder
            except OSError as error:
                why = "it is a symbolic link" if self._folder.is_symlink() else error
                raise FusecheckError(
                    f"cannot keep GPU leases in {self._folder} ({why}); set FUSECHECK_LEASE_DIR"
                ) from None

    def _try(self, folder: int, count: int, ticket: str | None) -> Lease | None:
        reserved = set(_wanted(folder, ticket))
        locks: dict[str, int] = {}
        for device in self.devices:
            if device not in reserved and len(locks) < count:
                name = f"gpu-{device.replace('/', '_')}"
                try:
                    descriptor = os.open(name, _READING, dir_fd=folder)
                except FileNotFoundError:
                    descriptor = _create(folder, name)
                if _try_to_lock(descriptor):
                    locks[device] = descriptor
                else:
                    os.close(descriptor)
        lease = Lease(locks)
        if len(locks) == count:
            return lease
        lease.release()
        return None


def _wanted(folder: int, before: str | None) -> Iterator[str]:
    """The devices of those ahead in the queue."""
    for ticket in sorted(name for name in os.listdir(folder) if name.startswith("wait-")):
        if ticket == before:
            return
        # What is gone, or is no plain file, or is not ours to remove, holds no place.
        with suppress(OSError), open(os.open(ticket, _READING, dir_fd=folder), "rb") as file:
            if _try_to_lock(file.fileno()):
                os.unlink(ticket, dir_fd=folder)
            else:
                yield from os.fsdecode(file.read() or b"").split("\n")


def _create(folder: int, name: str) -> int:
    """Other users must be able to open it, whatever our umask is."""
    descriptor = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, dir_fd=folder)
    os.fchmod(descriptor, 0o644)
    return descriptor


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
