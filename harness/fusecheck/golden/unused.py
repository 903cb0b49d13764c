"""Golden files that no test wants any more."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import FusecheckError
from . import store
from .format import torch_of
from .names import Layout, safe_name


@dataclass
class Unused:
    path: Path
    releases: list[str]


def files_by_folder(layout: Layout, devices: Collection[str]) -> dict[Path, list[Path]]:
    endings = tuple(f".{safe_name(device)}.txt" for device in devices)
    folders: dict[Path, list[Path]] = {}
    for path in sorted(layout.folder.glob("*/**/*.txt")):
        if path.name.endswith(endings):
            folders.setdefault(path.parent, []).append(path)
    return folders


def among(files: list[Path], used: Collection[str], spared: Collection[str]) -> Iterator[Unused]:
    """`spared` are the stems of tests that did not get as far as to tell which files they use.

    `used` is in lower case: where case is ignored, a folder may be listed in another spelling.
    """
    starts = tuple(stem + mark for stem in spared for mark in "@.")
    for path in files:
        if str(path).lower() not in used and not path.name.startswith(starts):
            with suppress(FusecheckError):  # What cannot be read may not be ours to judge.
                yield Unused(path, [*dict.fromkeys(map(torch_of, store.read(path).plans))])


def prune(layout: Layout, path: Path, release: str) -> None:
    store.forget(path, release)
    with suppress(OSError):  # `rmdir` fails at the first folder that is not empty.
        for folder in path.relative_to(layout.folder).parents[:-1]:
            (layout.folder / folder).rmdir()
