"""The output code in vLLM's compile cache. Its pickles are searched as bytes, and never loaded."""

import re
from collections.abc import Iterator
from pathlib import Path

from ..common.errors import FusecheckError, UsageError
from .writers import natural

_RANK_FOLDER = re.compile(r"rank_(\d+)_(\d+)")
_BEGINNING = rb'(?:\s*r?"""\s*Compile-time auto-tuning block|# AOT ID)'
_PICKLED_CODE = re.compile(rb"X(.{4})(?=" + _BEGINNING + rb")", re.DOTALL)
"""A pickle's opcode for a long string, and that string's length."""


def rank_folders(path: Path) -> list[Path]:
    """The rank folders of the one cache at or below `path`, in the order of their ranks."""
    named = (x for x in (path, *path.rglob("rank_*")) if _RANK_FOLDER.fullmatch(x.name))
    folders = [x for x in named if artifacts_in(x)]
    if len(caches := sorted({str(x.parent) for x in folders})) > 1:
        raise UsageError(f"{path} has {len(caches)} caches: name one, such as {caches[0]}")
    return sorted(folders, key=lambda x: [*map(int, x.name.split("_")[:0:-1])])


def artifacts_in(folder: Path) -> list[Path]:
    """A folder's artifacts. A model that is compiled ahead of time has all its graphs in one."""
    found = [*folder.rglob("artifact_*")] or [x for x in folder.glob("model") if x.is_file()]
    return sorted(found, key=lambda x: natural(str(x)))


def code_in(artifact: Path) -> list[str]:
    """An artifact is a pickle, or a folder with the code beside pickles that repeat it."""
    if artifact.is_dir():
        texts = (file.read_bytes() for file in sorted(artifact.rglob("*.py")))
        found = [text for text in texts if re.match(_BEGINNING, text)]
    else:
        found = [*_pickled(artifact)]
    return [text.decode(errors="replace") for text in dict.fromkeys(found)]


def _pickled(file: Path) -> Iterator[bytes]:
    content = file.read_bytes()
    for start in _PICKLED_CODE.finditer(content):
        if (end := start.end() + int.from_bytes(start[1], "little")) > len(content):
            raise FusecheckError(f"{file} is cut short")
        yield content[start.end() : end]
