"""Which file holds a test's plans."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..common.settings import Settings

_PART_LENGTH, _FILE_NAME_LENGTH = 120, 255
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?")


@dataclass(frozen=True)
class Layout:
    """`folder` mirrors the tests under `root`."""

    root: Path
    folder: Path

    @classmethod
    def of(cls, root: Path, settings: Settings) -> "Layout":
        if settings.file and settings.golden:
            return cls(settings.file.parent, settings.golden)
        return cls(root, root / "golden")

    def path(self, module: Path, test: str, name: str | None, device: str) -> Path:
        """`suites/a/test_b.py::test_c[4]` -> `golden/a/test_b/test_c[4].h100.txt`."""
        folder, ending = self.folder_of(module), f".{safe_name(device)}.txt"

        def file(stem: str) -> str:
            if name is None:
                return stem + ending
            whole = f"{stem}@{safe_name(name)}{ending}"
            fits = len(whole) <= _FILE_NAME_LENGTH
            return whole if fits else f"{stem}@{_hashed(name[:40], name)}{ending}"

        today, *earlier = map(file, self.stems(module, test))
        # We list the folder, since `exists` would find another test's file where case is ignored.
        present = [x for x in (today, *earlier) if earlier and self._is_listed(folder / x)]
        return folder / (present[0] if present else today)

    def folder_of(self, module: Path) -> Path:
        if not module.is_relative_to(self.root):
            return self.folder / "outside" / safe_name(str(module))
        relative = module.relative_to(self.root)
        if relative.parts[0] == "suites" and not self.root.joinpath(*relative.parts[1:]).exists():
            relative = Path(*relative.parts[1:])
        return self.folder / relative.with_suffix("")

    def stems(self, module: Path, test: str) -> list[str]:
        """How the test's file names start: today, and then in fusecheck 0.1.0 if that differs."""
        stem, folder = safe_name(test), self.folder_of(module).relative_to(self.folder).as_posix()
        # Folders whose names differ by case or accents alone are one on some file systems.
        merges = module.is_relative_to(self.root) and (
            folder.lower() != folder or not folder.isascii()
        )
        if merges or _WINDOWS_DEVICE.fullmatch(stem):
            return [_hashed(f"_{test}" if not merges else test, f"{folder}::{test}"), stem]
        return [stem]

    def modules_of(self, folder: Path) -> set[Path]:
        """The Python files under `root` whose plans would be in `folder`, if case is ignored."""
        relative = folder.relative_to(self.folder)
        places = (top / relative.parent for top in (self.root, self.root / "suites"))
        files = (file for place in places for file in place.glob("*.py"))
        like = (file for file in files if file.stem.lower() == folder.name.lower())
        return {file for file in like if self.folder_of(file).parent == folder.parent}

    def _is_listed(self, path: Path) -> bool:
        inside = [path, *path.parents][: len(path.relative_to(self.folder).parts)]
        return path.is_file() and all(part.name in os.listdir(part.parent) for part in inside)


def safe_name(text: str) -> str:
    """A file name that no other text gets, even where case is ignored."""
    return text if text and _plain(text) == text == text.lower() else _hashed(text, text)


def _plain(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.,=+\[\]-]+", "_", text).lstrip(".")[:_PART_LENGTH]


def _hashed(shown: str, identity: str) -> str:
    digest = hashlib.sha256(identity.encode(errors="surrogatepass")).hexdigest()
    return f"{_plain(shown)}~{digest[:8]}"
