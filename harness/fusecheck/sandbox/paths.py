"""Resolving a path as the kernel would if the program's changes were real."""

import errno
import os
import re
import stat
from typing import NamedTuple

from .overlay import Overlay
from .syscalls import AT_FDCWD
from .tracee import error

_MAX_LINKS = 40
_DESCRIPTOR = re.compile(r"/proc/\d+(/task/\d+)?/fd/\d+")


class Resolved(NamedTuple):
    path: str
    is_diverted: bool
    """Whether the kernel, left to itself, might arrive somewhere else."""


class Resolver:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._folders: dict[str, Resolved] = {}
        """Nearly all calls are Python's imports, which look into the same folders many times."""
        self.untouched: set[str] = set()
        """Absolute paths that a reader may be left alone with, until something changes."""
        overlay.on_change = self._forget

    def _forget(self) -> None:
        self._folders.clear()
        self.untouched.clear()

    def resolve(self, thread: int, at: int, text: str, *, follow: bool, writes: bool) -> Resolved:
        """`at` is the descriptor of the folder in which a relative path starts."""
        if self._overlay.is_private(text):  # The kernel may have told the program such a name.
            seen = self._overlay.as_seen(text) or "/"
            return Resolved(self.resolve(thread, at, seen, follow=follow, writes=writes).path, True)
        start = Resolved("", False) if text[0] == "/" else self._folder_of(thread, at)
        folder, _, name = text.rstrip("/").rpartition("/")
        key = f"{start.path}/{folder}"
        if writes or (found := self._folders.get(key)) is None:
            walk = _Walk(self._overlay, thread, writes, start.path)
            found = walk.along(f"{folder}/.", follow=True)
            if not walk.saw_proc:
                self._folders[key] = found
        last = _Walk(self._overlay, thread, writes, found.path)
        end = last.along(name, follow=follow)
        is_diverted = start.is_diverted or found.is_diverted or end.is_diverted
        is_lasting = text[0] == "/" and key in self._folders and not last.saw_proc
        if follow and is_lasting and not is_diverted:
            self.untouched.add(text)
        return Resolved(end.path, is_diverted)

    def _folder_of(self, thread: int, at: int) -> Resolved:
        place = place_of(thread, at)
        if not place.startswith("/"):
            raise error(errno.ENOTDIR)
        seen = self._overlay.as_seen(place)
        return Resolved(seen.rstrip("/"), seen != place)


def place_of(thread: int, descriptor: int) -> str:
    """The kernel's name for one of a thread's open files, or for its working directory."""
    link = "cwd" if descriptor == AT_FDCWD else f"fd/{descriptor}"
    try:
        return os.readlink(f"/proc/{thread}/{link}")
    except FileNotFoundError:
        raise error(errno.EBADF) from None


def has_name(place: str) -> bool:
    """False for a pipe, a socket and a file that is in no folder."""
    return place.startswith("/") and not place.endswith(" (deleted)")


class _Walk:
    def __init__(self, overlay: Overlay, thread: int, writes: bool, start: str) -> None:
        self._overlay, self._thread, self._writes, self._here = overlay, thread, writes, start
        self.saw_proc = False

    def along(self, text: str, *, follow: bool) -> Resolved:
        overlay, ahead, links, is_diverted = self._overlay, text.split("/")[::-1], 0, False
        while ahead:
            name = ahead.pop()
            if name in ("", ".", ".."):
                self._here = self._here.rpartition("/")[0] if name == ".." else self._here
                continue
            path = f"{self._here}/{name}"
            if path == overlay.private:
                raise error(errno.ENOENT)
            place = overlay.locate(path)
            is_diverted |= place != path
            target = self._link(place, is_last=not ahead) if ahead or follow else None
            if target is None:
                self._here = path
                continue
            if (links := links + 1) > _MAX_LINKS:
                raise error(errno.ELOOP)
            if overlay.is_private(target) or place.startswith("/proc/"):
                is_diverted |= overlay.as_seen(target) != target
                target = overlay.as_seen(target) or "/"
            self._here = "" if target.startswith("/") else self._here
            ahead += target.split("/")[::-1]
        return Resolved(self._here, is_diverted)

    def _link(self, place: str, is_last: bool) -> str | None:
        """What a symbolic link holds, or None if `place` is not to be followed."""
        if place in ("/proc/self", "/proc/thread-self"):
            self.saw_proc = True
            return str(self._thread)
        try:
            target = os.readlink(place)
        except OSError as failure:
            if is_last or failure.errno == errno.EINVAL:
                return None
            raise
        if not place.startswith("/proc/"):
            return target
        self.saw_proc = True
        if is_last and _DESCRIPTOR.fullmatch(place):
            # Opening it again grants nothing new, unless a reader asks to write.
            is_writable = os.lstat(place).st_mode & stat.S_IWUSR
            return target if self._writes and has_name(target) and not is_writable else None
        return target if has_name(target) or ":[" not in target else None
