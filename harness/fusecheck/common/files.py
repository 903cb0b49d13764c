"""Reading files, and writing them so that no crash or second writer leaves half of one."""

import fcntl
import gzip
import io
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

Kind = TypeVar("Kind")
_GZIP_MAGIC = b"\x1f\x8b"
_MAX_LINKS = 40


def open_text(path: Path) -> io.TextIOWrapper:
    """Open UTF-8, or the UTF-16 of PowerShell's redirection. The file may be gzipped, or a pipe."""
    raw: Any = path.open("rb")
    if raw.peek(2).startswith(_GZIP_MAGIC):
        raw = gzip.GzipFile(fileobj=raw)
    return io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), errors="replace")


def from_plain_data(data: Any, kind: type[Kind]) -> Kind:
    """Parsed JSON as a dataclass. Raises ValueError with the path of a wrong field."""
    import msgspec  # Not needed to write, so a borrowed environment (`--python`) may lack it.

    return msgspec.convert(data, kind)


def write_atomically(path: Path, content: str | bytes) -> None:
    """A pipe, a device or an open descriptor such as /dev/stdout is written to as it is."""
    data = content.encode() if isinstance(content, str) else content
    descriptor = _descriptor_named(path)
    if descriptor is not None or is_special(path):
        with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
            stream.write(data)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with unfinished.open("wb") as file:
            with suppress(
                OSError
            ):  # Tells `remove_unfinished` that we are alive, where locks work.
                fcntl.flock(file, fcntl.LOCK_EX)
            file.write(data)
            file.flush()
            # Otherwise a power cut could keep the new name and lose the content.
            os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, unfinished)
            unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def is_special(path: Path) -> bool:
    return path.exists() and not (path.is_file() or path.is_dir())


def _descriptor_named(path: Path) -> int | None:
    """The shell may have opened a plain file there, to append to it or to share it with others."""
    for _ in range(_MAX_LINKS):
        if path.parent.resolve() == Path(f"/proc/{os.getpid()}/fd") and path.name.isdigit():
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def remove_unfinished(folder: Path) -> None:
    """Clear up after writers that were killed."""
    for leftover in folder.glob(f".{'[0-9a-f]' * 32}.tmp"):
        with suppress(OSError), leftover.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            leftover.unlink()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold `folder` against other processes. Locking the folder itself leaves no file behind."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusecheck"
