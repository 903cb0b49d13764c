"""What the tracer does with each system call. An OSError here becomes the call's own error."""

import errno
import os
import socket
import stat
import struct
from collections.abc import Iterator

from . import storage
from .overlay import Overlay
from .paths import Resolved, Resolver, has_name, place_of
from .seccomp import LARGE_WRITE
from .syscalls import (
    AT_FDCWD,
    AT_REMOVEDIR,
    AT_SYMLINK_FOLLOW,
    AT_SYMLINK_NOFOLLOW,
    LSEEK,
    SYSCALLS,
    Syscall,
)
from .tracee import Tracee, error

_NO_REPLACE, _KEEP_SIZE = 1, 1
_SOCKET_PATH, _LARGEST_WRITE = 107, 0x7FFFF000
_UNIX = struct.pack("H", socket.AF_UNIX)


class Redirector:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay, self._resolver = overlay, Resolver(overlay)
        self._calls = {call.number: call for call in SYSCALLS}
        self._socket_folders: dict[int, int] = {}

    def handle(self, tracee: Tracee) -> None:
        call = self._calls.get(tracee.number)
        try:
            if call is None:  # A filter of the program's own has asked for a tracer.
                raise error(errno.ENOSYS)
            getattr(self, call.action)(tracee, call)
        except Exception as failure:  # Whatever went wrong, the call must not go through.
            tracee.answer(-(getattr(failure, "errno", None) or errno.EIO))

    def look(self, tracee: Tracee, call: Syscall) -> None:
        if (text := _text(tracee, call)) and text not in self._resolver.untouched:
            follow = call.follows and not _flags(tracee, call) & AT_SYMLINK_NOFOLLOW
            found = self._resolve(tracee, call, text, follow=follow, writes=False)
            self._read(tracee, call, text, found, listing=False)

    def open(self, tracee: Tracee, call: Syscall) -> None:
        flags = os.O_CREAT | os.O_WRONLY | os.O_TRUNC if call.name == "creat" else 0
        flags |= _flags(tracee, call)
        if flags & os.O_PATH:  # The kernel then ignores the flags that would write.
            flags &= os.O_NOFOLLOW
        text, changes = _required(tracee, call), flags & (os.O_ACCMODE | os.O_TRUNC)
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        follow = not (flags & os.O_NOFOLLOW or is_exclusive)
        writes = bool(changes or flags & os.O_CREAT)
        if not writes and text in self._resolver.untouched:
            return
        if not writes and text == ".." and call.at and self._climbs_real_tree(tracee):
            return
        found = self._resolve(tracee, call, text, follow=follow, writes=writes)
        if not writes:
            self._read(tracee, call, text, found, listing=True)
            return
        overlay, path = self._overlay, found.path
        mode, place = overlay.mode(path), overlay.locate(path)
        if mode is None:
            if not flags & os.O_CREAT:
                raise error(errno.ENOENT)
            place = overlay.for_creating(path)
        elif is_exclusive:
            raise error(errno.EEXIST)
        elif flags & os.O_TMPFILE == os.O_TMPFILE:
            place = overlay.for_writing(path)
        elif changes and stat.S_ISREG(mode) and path not in overlay.allowed:
            if not os.access(place, os.W_OK):
                raise error(errno.EACCES)
            place = overlay.for_writing(path, keep_content=not flags & os.O_TRUNC)
        elif changes and stat.S_ISBLK(mode) and path not in overlay.allowed:
            raise error(errno.EROFS)
        _point(tracee, call, text, place)

    def modify(self, tracee: Tracee, call: Syscall) -> None:
        text = _text(tracee, call)
        if not text:
            if call.at:  # The descriptor itself is meant.
                self.modify_open_file(tracee, call)
            return
        follow = call.follows and not _flags(tracee, call) & AT_SYMLINK_NOFOLLOW
        path = self._resolve(tracee, call, text, follow=follow).path
        _point(tracee, call, text, self._overlay.for_writing(path))

    def modify_open_file(self, tracee: Tracee, call: Syscall) -> None:
        """An open file cannot be exchanged for a copy, so a real one's attributes stay."""
        place = place_of(tracee.thread, tracee.integer(0))
        if has_name(place) and not (self._overlay.is_private(place) or self._is_allowed(place)):
            raise error(errno.EROFS)

    def create(self, tracee: Tracee, call: Syscall) -> None:
        text = _required(tracee, call)
        path = self._resolve(tracee, call, text).path
        self._overlay.on_change()  # It may be a symbolic link.
        _point(tracee, call, text, self._overlay.for_creating(path))

    def make_folder(self, tracee: Tracee, call: Syscall) -> None:
        overlay, text = self._overlay, _required(tracee, call)
        path = self._resolve(tracee, call, text).path
        is_needed = overlay.allowed.lies_below(path) and path not in overlay.allowed
        if is_needed and overlay.locate(path) == path:
            _point(tracee, call, text, path)
        else:
            _point(tracee, call, text, overlay.for_creating(path))

    def link(self, tracee: Tracee, call: Syscall) -> None:
        overlay, old, new = self._overlay, _required(tracee, call), _required(tracee, call, 1)
        follow = bool(_flags(tracee, call) & AT_SYMLINK_FOLLOW)
        source = self._resolve(tracee, call, old, follow=follow).path
        target = self._resolve(tracee, call, new, which=1).path
        # One file with a name on each side would let a held write through.
        is_open_file = source.startswith("/proc/")
        if not is_open_file and self._is_allowed(source) != self._is_allowed(target):
            raise error(errno.EXDEV)
        _point(tracee, call, old, overlay.for_writing(source))
        _point(tracee, call, new, overlay.for_creating(target), which=1)

    def remove(self, tracee: Tracee, call: Syscall) -> None:
        text = _entry(tracee, call)
        path = self._resolve(tracee, call, text).path
        if self._is_allowed(path):
            self._overlay.on_change()
            _point(tracee, call, text, path)
            return
        folder = call.name == "rmdir" or bool(_flags(tracee, call) & AT_REMOVEDIR)
        self._overlay.remove(path, folder=folder)
        tracee.answer(0)

    def rename(self, tracee: Tracee, call: Syscall) -> None:
        texts = _entry(tracee, call), _entry(tracee, call, 1)
        source, target = (self._resolve(tracee, call, texts[at], which=at).path for at in (0, 1))
        if self._is_allowed(source) and self._is_allowed(target):
            self._overlay.note_rename(source, target)
            _point(tracee, call, texts[0], source)
            _point(tracee, call, texts[1], target, which=1)
            return
        if (flags := _flags(tracee, call)) & ~_NO_REPLACE:
            # Many file systems refuse the other flags too.
            raise error(errno.EINVAL)
        self._overlay.rename(source, target, replace=not flags)
        tracee.answer(0)

    def tell_folder(self, tracee: Tracee, call: Syscall) -> None:
        place = place_of(tracee.thread, AT_FDCWD)
        if has_name(place) and self._overlay.is_private(place):
            name = os.fsencode(self._overlay.as_seen(place) or "/") + b"\0"
            if len(name) > tracee.arguments[1]:
                raise error(errno.ERANGE)
            tracee.write(tracee.arguments[0], name)
            tracee.answer(len(name))

    def name_socket(self, tracee: Tracee, call: Syscall) -> None:
        """A Unix socket is a file. A data loader's workers pass their tensors through one."""
        address = tracee.read(tracee.arguments[1], max(0, min(tracee.integer(2), 128)))
        text = os.fsdecode(address[2:].partition(b"\0")[0])
        if not address.startswith(_UNIX) or not text:
            return
        binds = call.name == "bind"
        found = self._resolver.resolve(
            tracee.thread, AT_FDCWD, text, follow=not binds, writes=binds
        )
        overlay = self._overlay
        if binds and overlay.mode(found.path) is not None:
            raise error(errno.EADDRINUSE)
        place = overlay.for_creating(found.path) if binds else overlay.locate(found.path)
        if place != found.path or found.is_diverted:
            address = _UNIX + os.fsencode(self._short_name(place)) + b"\0"
            tracee.set_argument(1, address)
            tracee.set_argument(2, len(address))

    def write(self, tracee: Tracee, call: Syscall) -> None:
        """We make a large write ourselves, to leave out its zeros."""
        descriptor, (_, address, count, offset, *_) = tracee.integer(0), tracee.arguments
        if not self._is_held(tracee, descriptor):
            return
        parts = [(address, count)]
        if call.name == "writev":
            parts = list(struct.iter_unpack("PN", tracee.read(address, 16 * min(count, 1024))))
        with open(f"/proc/{tracee.thread}/fdinfo/{descriptor}") as facts:
            position, flags = int(next(facts).split()[1]), int(next(facts).split()[1], 8)
        link = f"/proc/{tracee.thread}/fd/{descriptor}"
        is_writable = flags & os.O_ACCMODE and os.access(link, os.R_OK | os.W_OK)
        # Only the kernel can append without overwriting another process's bytes.
        if flags & os.O_APPEND or not is_writable or sum(size for _, size in parts) < LARGE_WRITE:
            return
        file = os.open(link, os.O_RDWR)
        try:
            start = offset if call.name == "pwrite64" else position
            written = storage.write_sparsely(file, start, _blocks(tracee, parts))
        finally:
            os.close(file)
        if call.name == "pwrite64":
            tracee.answer(written)
        else:
            seek = descriptor, start + written, os.SEEK_SET
            tracee.replace_call(LSEEK.number or 0, seek, written)

    def reserve(self, tracee: Tracee, call: Syscall) -> None:
        """NumPy reserves a large file's blocks before it writes them."""
        descriptor, mode = tracee.integer(0), tracee.integer(1)
        if mode in (0, _KEEP_SIZE) and self._is_held(tracee, descriptor):
            link, end = f"/proc/{tracee.thread}/fd/{descriptor}", sum(tracee.arguments[2:4])
            if mode != _KEEP_SIZE and os.stat(link).st_size < end:
                os.truncate(link, end)
            tracee.answer(0)

    def copy(self, tracee: Tracee, call: Syscall) -> None:
        """The kernel would fill a sparse file's holes. Callers fall back to plain writes."""
        source, target = map(tracee.integer, (1, 0) if call.name == "sendfile" else (0, 2))
        if self._is_held(tracee, target):
            found = os.stat(f"/proc/{tracee.thread}/fd/{source}")
            if found.st_size - found.st_blocks * 512 > 64 * storage.BLOCK:
                raise error(errno.EINVAL)

    def _resolve(
        self,
        tracee: Tracee,
        call: Syscall,
        text: str,
        *,
        which: int = 0,
        follow: bool = False,
        writes: bool = True,
    ) -> Resolved:
        at = tracee.integer(call.paths[which] - 1) if call.at else AT_FDCWD
        follow = follow or (text.endswith("/") and call.action in ("look", "open", "modify"))
        return self._resolver.resolve(tracee.thread, at, text, follow=follow, writes=writes)

    def _read(
        self, tracee: Tracee, call: Syscall, text: str, found: Resolved, *, listing: bool
    ) -> None:
        place = self._overlay.for_reading(found.path, listing=listing)
        if found.is_diverted or place != found.path:
            _point(tracee, call, text, place)

    def _climbs_real_tree(self, tracee: Tracee) -> bool:
        """`rm -r` checks that the way up ends at the very folder that it came down from."""
        at = tracee.integer(0)
        place = place_of(tracee.thread, at)
        return at != AT_FDCWD and self._overlay.as_seen(place) == place

    def _is_allowed(self, path: str) -> bool:
        return path in self._overlay.allowed

    def _is_held(self, tracee: Tracee, descriptor: int) -> bool:
        is_private = self._overlay.is_private(place_of(tracee.thread, descriptor))
        return is_private and os.path.isfile(f"/proc/{tracee.thread}/fd/{descriptor}")

    def _short_name(self, place: str) -> str:
        """A socket's path must be short, so a long one goes through a descriptor of ours."""
        if len(os.fsencode(place)) <= _SOCKET_PATH:
            return place
        folder, name = os.path.split(place)
        identity = os.stat(folder).st_ino
        if identity not in self._socket_folders:
            self._socket_folders[identity] = os.open(folder, os.O_PATH)
        return f"/proc/{os.getpid()}/fd/{self._socket_folders[identity]}/{name}"


def _flags(tracee: Tracee, call: Syscall) -> int:
    return 0 if call.flags is None else tracee.integer(call.flags)


def _text(tracee: Tracee, call: Syscall, which: int = 0) -> str:
    address = tracee.arguments[call.paths[which]]
    return tracee.text(address) if address else ""


def _required(tracee: Tracee, call: Syscall, which: int = 0) -> str:
    if not (text := _text(tracee, call, which)):
        raise error(errno.ENOENT)
    return text


def _entry(tracee: Tracee, call: Syscall, which: int = 0) -> str:
    """A path that must end in a name of its own, since that name is to go."""
    text = _required(tracee, call, which)
    if text.rstrip("/").rpartition("/")[2] in ("", ".", ".."):
        raise error(errno.EINVAL)
    return text


def _point(tracee: Tracee, call: Syscall, text: str, place: str, which: int = 0) -> None:
    """Make the call go to `place`. An absolute path overrides its folder's descriptor."""
    place = place + "/" * text.endswith("/") or "/"
    if place != text:
        tracee.set_argument(call.paths[which], os.fsencode(place) + b"\0")


def _blocks(tracee: Tracee, parts: list[tuple[int, int]]) -> Iterator[bytes]:
    left = _LARGEST_WRITE
    for address, size in parts:
        end = address + min(size, left)
        left -= end - address
        for start in range(address, end, storage.BLOCK):
            yield tracee.read(start, min(storage.BLOCK, end - start))
