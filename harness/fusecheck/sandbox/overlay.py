"""The files as the program sees them: the user's, with the program's changes laid over them.

What the program writes to `/a/b` is kept at `PRIVATE/a/b`. A tree in memory tells which paths it
has changed. A renamed file or folder is not copied: its node remembers where the real one is. The
private folders also get empty stand-ins for real files, so that the kernel lists both together.

All paths here are absolute and free of symbolic links, and the root is the empty string.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from .allowed import Allowed
from .storage import copy_file, remove_tree
from .tracee import error


@dataclass
class Node:
    origin: str | None
    """The real path that shows through. None if the private folder decides, even by lacking it."""
    children: dict[str, "Node"] = field(default_factory=dict)
    is_changed_folder: bool = False
    """Whether a real folder's entries differ, so that its private twin must answer for it."""
    has_own_mode: bool = False


class Overlay:
    def __init__(self, private: str, allowed: Allowed) -> None:
        self.private, self.allowed = private, allowed
        self._renamed: dict[str, str] = {}
        """The present name of each real path that the program has renamed."""
        self._made: set[str] = set()
        """The paths that were let through, and that the program itself has created."""
        self.tree, self._hidden = Node(""), ""
        self.on_change: Callable[[], None] = lambda: None
        """Called when a path may have got another meaning."""

    def hide(self, path: str) -> None:
        """Leave `path` out of its folder's listing, so that a program that tidies up spares it."""
        if path.rpartition("/")[0] not in self.allowed:
            self._attach(path, Node(path))
            self._hidden = path

    def locate(self, path: str) -> str:
        """Where the kernel finds what the program knows as `path`."""
        if path in self.allowed:
            return path
        node, rest = self._deepest(path)
        if node.origin is None or (node.is_changed_folder and not rest):
            return self.private + path
        return node.origin + rest

    def as_seen(self, place: str) -> str:
        """The program's name for a place that the kernel reports."""
        if self.is_private(place):
            return place.removeprefix(self.private)
        old = max((x for x in self._renamed if _is_within(place, x)), key=len, default=None)
        return place if old is None else self._renamed[old] + place.removeprefix(old)

    def is_private(self, place: str) -> bool:
        return _is_within(place, self.private)

    def mode(self, path: str) -> int | None:
        """None if there is no such file."""
        try:
            return os.lstat(self.locate(path) or "/").st_mode
        except FileNotFoundError:
            return None

    def for_reading(self, path: str, *, listing: bool) -> str:
        place = self.locate(path)
        if place != path and os.path.isdir(place) and not os.path.islink(place):
            # A renamed folder's descriptor must lead back to its new name.
            if not self.is_private(place):
                self._switch_to_twin(path)
            if listing:
                with _unnoticed(self.private + path):
                    self._fill(path)
            return self.private + path
        return place

    def for_writing(self, path: str, *, keep_content: bool = True) -> str:
        """A private copy of an existing file. Devices, pipes and sockets hold nothing to keep."""
        place = self.locate(path) or "/"
        if path in self.allowed or self._deepest(path)[0].origin is None:
            return place
        mode = os.lstat(place).st_mode
        if stat.S_ISDIR(mode):
            self._switch_to_twin(path).has_own_mode = True
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            copy = f"{self.private}.copy"
            copy_file(place, copy, keep_content=keep_content)
            self._node(path).origin = None
            with _unnoticed(self.private + path.rpartition("/")[0]):
                os.rename(copy, self.private + path)
            self.on_change()
        else:
            raise error(errno.EROFS)
        return self.private + path

    def for_creating(self, path: str) -> str:
        if path in self.allowed:
            if not os.path.lexists(path):
                self._made.add(path)
            return path
        if self._deepest(path)[0].origin is None:  # The kernel decides, also between rivals.
            return self.private + path
        if self.mode(path) is not None:
            raise error(errno.EEXIST)
        self._check_may_change(path)
        self._claim(path)
        return self.private + path

    def remove(self, path: str, *, folder: bool) -> None:
        self._check_replaceable(path, by_folder=folder)
        self._check_may_change(path)
        self._claim(path)

    def rename(self, source: str, target: str, *, replace: bool) -> None:
        """Rename a path. At most one of `source` and `target` is let through."""
        mode = self.mode(source)
        if mode is None:
            raise error(errno.ENOENT)
        if self.mode(target) is not None:
            if not replace:
                raise error(errno.EEXIST)
            if source == target:
                return
            self._check_replaceable(target, by_folder=stat.S_ISDIR(mode))
        if target.startswith(f"{source}/"):
            raise error(errno.EINVAL)
        for path in (source, target):
            self._check_may_change(path)
        if source in self.allowed or target in self.allowed:
            self._move_across(source, target)
            return
        if any(_is_within(root, source) and os.path.lexists(root) for root in self.allowed.roots):
            raise error(errno.EBUSY)  # What is let through cannot move with it.
        moved = self._node(source)
        self._attach(target, moved)
        self._attach(source, Node(None))
        if stat.S_ISDIR(mode):
            remove_tree(self.private + target)
        os.rename(self.private + source, self.private + target)
        for old, name in self._renamed.items():
            if _is_within(name, source):
                self._renamed[old] = target + name.removeprefix(source)
        if moved.origin is not None:
            self._renamed[moved.origin] = target

    def note_rename(self, source: str, target: str) -> None:
        """Note a rename in which both paths are let through."""
        (self._made.add if source in self._made else self._made.discard)(target)
        self.on_change()

    def entries(self, path: str) -> list[str]:
        return os.listdir(self.for_reading(path, listing=True) or "/")

    def _move_across(self, source: str, target: str) -> None:
        """Saving under a temporary name and then renaming must work for a path let through."""
        is_leaving = target in self.allowed
        if not is_leaving and not self._is_programs_own(source):
            raise error(errno.EACCES)  # Its only copy would be gone at the end of the run.
        copy = f"{target}.fusecheck-{os.getpid()}" if is_leaving else f"{self.private}.copy"
        try:
            self._copy_tree(source, copy)
            if not is_leaving:
                self._claim(target)
            os.rename(copy, self.locate(target))
        finally:
            remove_tree(copy)
        if is_leaving:
            self._claim(source)
        else:
            remove_tree(source)

    def _is_programs_own(self, path: str) -> bool:
        is_folder = stat.S_ISDIR(os.lstat(path).st_mode)
        within = (f"{path}/{name}" for name in (os.listdir(path) if is_folder else ()))
        return path in self._made and all(map(self._is_programs_own, within))

    def _copy_tree(self, path: str, place: str) -> None:
        mode = self.mode(path) or 0
        if not stat.S_ISDIR(mode):
            copy_file(self.locate(path), place)
            return
        os.mkdir(place, stat.S_IMODE(mode) | stat.S_IRWXU)
        for name in self.entries(path):
            self._copy_tree(f"{path}/{name}", f"{place}/{name}")

    def _check_replaceable(self, path: str, *, by_folder: bool) -> None:
        mode = self.mode(path)
        if mode is None:
            raise error(errno.ENOENT)
        if stat.S_ISDIR(mode) != by_folder:
            raise error(errno.ENOTDIR if by_folder else errno.EISDIR)
        if by_folder and self.entries(path):
            raise error(errno.ENOTEMPTY)

    def _check_may_change(self, path: str) -> None:
        """A program that probes for a writable folder should get the answer of a real run."""
        folder = path.rpartition("/")[0]
        node, rest = self._deepest(folder)
        is_real = node.origin is not None and folder not in self.allowed
        is_real = is_real and bool(rest or not node.has_own_mode)
        place = (f"{node.origin}{rest}" if is_real else self.locate(folder)) or "/"
        if not stat.S_ISDIR(os.stat(place).st_mode):
            raise error(errno.ENOTDIR)
        if not os.access(place, os.W_OK | os.X_OK):
            raise error(errno.EACCES)

    def _deepest(self, path: str) -> tuple[Node, str]:
        """The last node on the way to `path`, and the rest of the way."""
        node, done = self.tree, 0
        for name in path.split("/")[1:]:
            if name not in node.children:
                break
            node, done = node.children[name], done + 1 + len(name)
        return node, path[done:]

    def _node(self, path: str) -> Node:
        """The node of an existing path, which then has a private twin or a stand-in."""
        node, here = self.tree, ""
        for name in path.split("/")[1:]:
            here += f"/{name}"
            if name not in node.children:
                origin = None if node.origin is None else f"{node.origin}/{name}"
                if origin is not None:
                    with _unnoticed(self.private + here.rpartition("/")[0]):
                        _make_stand_in(origin, self.private + here)
                node.children[name] = Node(origin)
            node = node.children[name]
        return node

    def _attach(self, path: str, node: Node) -> None:
        folder, _, name = path.rpartition("/")
        self._switch_to_twin(folder).children[name] = node
        self.on_change()

    def _switch_to_twin(self, folder: str) -> Node:
        node = self._node(folder)
        if node.origin is not None and not node.is_changed_folder:
            real = os.stat(node.origin or "/")
            os.utime(self.private + folder, ns=(real.st_atime_ns, real.st_mtime_ns))
            node.is_changed_folder = True
            self.on_change()
        return node

    def _claim(self, path: str) -> None:
        """Make `path` the program's own, with nothing there."""
        if self.mode(path) is not None:
            self._node(path)  # Removing its stand-in then renews the folder's time.
        self._attach(path, Node(None))
        remove_tree(self.private + path)

    def _fill(self, path: str) -> None:
        """Bring a private folder's stand-ins up to date."""
        node, twin = self._node(path), self.private + path
        real = dict(self._real_entries(path, node))
        for name in os.listdir(twin):
            is_stand_in = node.origin is not None and name not in node.children
            if (is_stand_in or f"{path}/{name}" in self.allowed) and name not in real:
                remove_tree(f"{twin}/{name}")
            real.pop(name, None)
        for name, origin in real.items():
            with suppress(FileNotFoundError):
                _make_stand_in(origin, f"{twin}/{name}")

    def _real_entries(self, path: str, node: Node) -> Iterator[tuple[str, str]]:
        if node.origin is not None:
            names = (x for x in os.listdir(node.origin or "/") if x not in node.children)
            yield from ((name, f"{node.origin}/{name}") for name in names)
        for root in self.allowed.roots:
            folder, _, name = root.rpartition("/")
            if folder == path and root != self._hidden and os.path.lexists(root):
                yield name, root


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


@contextmanager
def _unnoticed(twin: str) -> Iterator[None]:
    """Our own work in a private folder leaves its time and mode, by which programs sort folders."""
    before = os.stat(twin)
    os.chmod(twin, before.st_mode | stat.S_IRWXU)
    try:
        yield
    finally:
        os.chmod(twin, before.st_mode)
        os.utime(twin, ns=(before.st_atime_ns, before.st_mtime_ns))


def _make_stand_in(origin: str, place: str) -> None:
    """A listing tells each entry's type, so that must be right."""
    mode = os.lstat(origin).st_mode
    with suppress(FileExistsError):
        if stat.S_ISDIR(mode):
            os.mkdir(place, stat.S_IMODE(mode) | stat.S_IRWXU)
        elif stat.S_ISLNK(mode):
            os.symlink(os.readlink(origin), place)
        else:
            os.close(os.open(place, os.O_CREAT | os.O_EXCL, 0o600))
