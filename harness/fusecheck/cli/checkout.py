"""A revision's files in a folder of their own. The user's repository is only read."""

import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ..common.errors import UsageError

_COPIED_BYTES, _COPIED_FILES = 64 << 20, 2000
_NO_SIDE_EFFECTS = (
    *(f"core.hooksPath={os.devnull}", "core.fsmonitor=false", "core.splitIndex=false"),
    *("core.sparseCheckout=false", "index.sparse=false", "submodule.recurse=false"),
)
OF_ONE_REPOSITORY = (
    *("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX"),
    "GIT_OBJECT_DIRECTORY",
)
"""A hook has these set. They would lead git from any other folder to the user's repository."""


def git(folder: Path, *words: str | Path, variables: Mapping[str, str] | None = None) -> str:
    settings = (word for setting in _NO_SIDE_EFFECTS for word in ("-c", setting))
    inherited = {name: x for name, x in os.environ.items() if name not in OF_ONE_REPOSITORY}
    try:
        done = subprocess.run(
            ["git", *settings, *words],
            cwd=folder,
            env={**inherited, **(variables or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except OSError as error:
        raise UsageError(f"--base needs git, which cannot be run: {error.strerror}") from None
    if done.returncode:
        raise UsageError(done.stderr.decode(errors="replace").strip().removeprefix("fatal: "))
    return os.fsdecode(done.stdout).removesuffix("\n")


def top_of(folder: Path) -> Path:
    try:
        return Path(git(folder, "rev-parse", "--show-toplevel")).resolve()
    except UsageError as error:
        raise UsageError(
            f"--base needs a git repository, and {folder} is in none: {error}"
        ) from None


def commit_of(top: Path, revision: str) -> str:
    try:
        named = git(top, "rev-parse", "--verify", "--quiet", "--end-of-options", revision)
        return git(top, "rev-parse", "--verify", "--quiet", f"{named}^{{commit}}")
    except UsageError:
        is_shallow = git(top, "rev-parse", "--is-shallow-repository") == "true"
        hint = "; this clone is shallow, so fetch more of its history" * is_shallow
        raise UsageError(f"there is no revision {revision!r} in {top}{hint}") from None


@dataclass
class Checkout:
    top: Path
    """The root of the user's working tree."""
    root: Path
    """The root of this copy."""
    may_link: bool
    """Whether what runs here may reach the user's large files. If not, it goes without them."""
    holds_writes: bool = False
    """Whether its writes are held back, so that even a small folder needs no copy."""

    def write_commit(self, commit: str) -> None:
        self._write_commit(commit)
        if not self.may_link:
            self._remove_links_that_leave()

    def _remove_links_that_leave(self) -> None:
        for folder, folders, files in os.walk(self.root):
            for link in filter(Path.is_symlink, (Path(folder, x) for x in (*folders, *files))):
                if not Path(os.path.realpath(link)).is_relative_to(self.root):
                    link.unlink()

    def _write_commit(self, commit: str) -> None:
        """Use an index of our own, so that the user's filters apply and their index stays."""
        self._start_repository(commit)
        own = {"GIT_INDEX_FILE": str(self.root / ".git" / "index")}
        git(self.top, "read-tree", commit, variables=own)
        git(self.top, "checkout-index", "--all", f"--prefix={self.root}/", variables=own)
        for entry in _names(git(self.top, "ls-tree", "-rz", commit)):
            facts, _, name = entry.partition("\t")
            if facts.split()[1] == "commit" and (self.top / name / ".git").exists():
                part = replace(self, top=self.top / name, root=self.root / name)
                part._write_commit(commit_of(part.top, facts.split()[2]))
        self.carry(self._others("--ignored", "--directory"))

    def write_working_tree(self) -> None:
        self._start_repository(commit_of(self.top, "HEAD"))
        git(self.root, "read-tree", "HEAD")
        for name in _names(git(self.top, "ls-files", "-z")):
            if os.path.lexists(self.top / name) and not os.path.lexists(self.root / name):
                self._copy(name)
        self.carry([*self.untracked(), *self._others("--ignored", "--directory")])

    def untracked(self) -> list[str]:
        return self._others()

    def carry(self, names: Iterable[str]) -> list[str]:
        """Bring over those of the working tree's files that this copy lacks, and return them."""
        carried = []
        for name in (x.rstrip("/") for x in names if "__pycache__" not in Path(x).parts):
            source, place = self.top / name, self.root / name
            if not place.parent.resolve().is_relative_to(self.root):
                continue  # A link leads out of this copy, and nothing may be made there.
            if place.is_dir() and not place.is_symlink() and source.is_dir():
                carried += self.carry(f"{name}/{x}" for x in os.listdir(source) if x != ".git")
            elif os.path.lexists(place) or any(x.is_file() for x in place.parents):
                continue
            elif _is_small(source) and not (self.holds_writes and source.is_dir()):
                self._copy(name)
                carried.append(name)
            elif self.may_link:
                place.parent.mkdir(parents=True, exist_ok=True)
                place.symlink_to(source)
                carried.append(name)
        return carried

    def link_neighbours(self) -> None:
        """Link the repository's neighbours, so that a path such as ../data leads where it did."""
        if self.may_link and os.access(self.top.parent, os.R_OK) and self.top.name:
            for neighbour in (x for x in self.top.parent.iterdir() if x != self.top):
                (self.root.parent / neighbour.name).symlink_to(neighbour)

    def _copy(self, name: str) -> None:
        source, place = self.top / name, self.root / name
        place.parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink():
            # A link that may not be followed for a write is left out, unless it stays in the copy.
            if self.may_link or (place.parent / source.readlink()).resolve().is_relative_to(
                self.root
            ):
                place.symlink_to(source.readlink())
        elif source.is_dir() and os.access(source, os.R_OK | os.X_OK):
            place.mkdir()
            for child in (x for x in os.listdir(source) if x not in (".git", "__pycache__")):
                self._copy(f"{name}/{child}")
        elif source.is_file() and os.access(source, os.R_OK):
            shutil.copy2(source, place)

    def _others(self, *flags: str) -> list[str]:
        return _names(git(self.top, "ls-files", "-z", "--others", "--exclude-standard", *flags))

    def _start_repository(self, commit: str) -> None:
        """Many programs ask git for their commit. This one borrows the user's objects."""
        self.root.mkdir(parents=True, exist_ok=True)
        kind = git(self.top, "rev-parse", "--show-object-format")
        git(self.root, "init", "--quiet", "--template=", f"--object-format={kind}")
        own = self.root / ".git"
        objects, shallow = (
            self.top / git(self.top, "rev-parse", "--git-path", x) for x in ("objects", "shallow")
        )
        (own / "objects" / "info" / "alternates").write_bytes(os.fsencode(objects) + b"\n")
        if shallow.exists():
            shutil.copy(shallow, own)
        git(self.root, "update-ref", "--no-deref", "HEAD", commit)


def _names(output: str) -> list[str]:
    return [name for name in output.split("\0") if name]


def _is_small(path: Path) -> bool:
    size = 0
    for number, file in enumerate(_files_in(path)):
        if (size := size + file.lstat().st_size) > _COPIED_BYTES or number > _COPIED_FILES:
            return False
    return True


def _files_in(path: Path) -> Iterator[Path]:
    if path.is_symlink() or not path.is_dir():
        yield path
    else:
        yield from (Path(folder, x) for folder, _, names in os.walk(path) for x in names)
