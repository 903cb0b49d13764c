"""What a program would have changed, once it has ended. Its temporary files are gone by then."""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass

from .overlay import Node, Overlay


@dataclass(frozen=True)
class HeldBack:
    action: str
    """`create`, `change`, `delete` or `rename`."""
    path: str
    new_path: str | None = None


def held_back(overlay: Overlay) -> list[HeldBack]:
    found = list(_changes(overlay.private, "", overlay.tree))
    renamed = {change.path for change in found if change.action == "rename"}
    return [x for x in found if not (x.action == "delete" and x.path in renamed)]


def _changes(private: str, folder: str, parent: Node) -> Iterator[HeldBack]:
    for name, node in sorted(parent.children.items()):
        path = f"{folder}/{name}"
        if name == "__pycache__":
            continue
        if node.origin is not None:
            if node.origin != f"{parent.origin}/{name}":
                yield HeldBack("rename", node.origin, path)
            elif node.has_own_mode:
                yield HeldBack("change", path)
        elif parent.origin is not None:
            before, after = _state(f"{parent.origin}/{name}"), _state(private + path)
            if before != after:
                action = "create" if before is None else "delete" if after is None else "change"
                yield HeldBack(action, path)
        yield from _changes(private, path, node)


def _state(place: str) -> tuple[int, int, int] | None:
    """A file's mode, size and time, all of which a copy keeps until it is written to."""
    try:
        found = os.lstat(place)
    except OSError:
        return None
    return found.st_mode, 0 if stat.S_ISDIR(found.st_mode) else found.st_size, found.st_mtime_ns
