"""Keeping the private copies small: a block of zeros becomes a hole, which takes no disk."""

import errno
import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress

from .tracee import error

BLOCK = 1 << 18
_ZEROS = bytes(BLOCK)
_RESERVE = 1 << 30
"""Bytes of the disk that stay free, or a tenth of a smaller one."""


def write_sparsely(file: int, offset: int, blocks: Iterable[bytes]) -> int:
    """Returns the number of bytes written."""
    end = offset
    for block in blocks:
        if not (_ZEROS.startswith(block) and _ZEROS.startswith(_content(file, end, len(block)))):
            disk = os.fstatvfs(file)
            if disk.f_bavail * disk.f_frsize < min(_RESERVE, disk.f_blocks * disk.f_frsize // 10):
                raise error(errno.ENOSPC)
            if os.pwrite(file, block, end) < len(block):
                raise error(errno.ENOSPC)
        end += len(block)
    grow(file, end)
    return end - offset


def grow(file: int, size: int) -> None:
    if os.fstat(file).st_size < size:
        os.ftruncate(file, size)


def _content(file: int, offset: int, size: int) -> bytes:
    """Empty for a hole, which is faster to ask for than to read."""
    try:
        is_hole = os.lseek(file, offset, os.SEEK_DATA) >= offset + size
    except OSError as failure:
        is_hole = failure.errno == errno.ENXIO  # No data follows.
    return b"" if is_hole else os.pread(file, size, offset)


def copy_file(source: str, target: str, *, keep_content: bool = True) -> None:
    """A file or a symbolic link, with its mode and times."""
    remove_tree(target)
    found = os.lstat(source)
    if stat.S_ISLNK(found.st_mode):
        os.symlink(os.readlink(source), target)
        return
    if not stat.S_ISREG(found.st_mode):
        raise error(errno.EXDEV)
    try:
        with open(target, "x+b") as copy:
            if keep_content:
                with open(source, "rb") as file:
                    write_sparsely(copy.fileno(), 0, iter(lambda: file.read(BLOCK), b""))
    except OSError:
        remove_tree(target)
        raise
    os.chmod(target, stat.S_IMODE(found.st_mode))
    os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))


def remove_tree(place: str) -> None:
    """Whatever is there, also folders that the program has made read-only."""
    if os.path.islink(place) or not os.path.isdir(place):
        with suppress(FileNotFoundError):
            os.unlink(place)
        return
    os.chmod(place, stat.S_IRWXU)
    for folder, names, _ in os.walk(place):
        for below in (os.path.join(folder, name) for name in names):
            if not os.path.islink(below):
                os.chmod(below, stat.S_IRWXU)
    shutil.rmtree(place)
