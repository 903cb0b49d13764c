"""write a first workload and test into a repository"""

import argparse
import configparser
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path

from ..common.errors import UsageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_FIRST_TEST = Path(__file__).with_name("first_test.py.in")
_PYPROJECT = "# Makes this folder pytest's root, where golden/ is kept.\n[tool.fusecheck]\n"
# In the order in which pytest looks at them, each with the section that it reads.
_PYTEST_CONFIGS = {
    "pytest.toml": "pytest",
    ".pytest.toml": "pytest",
    "pytest.ini": "pytest",
    ".pytest.ini": "pytest",
    "pyproject.toml": "tool.pytest",
    "tox.ini": "pytest",
    "setup.cfg": "tool:pytest",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, nargs="?", default=Path(), help="the repository (default: here)")
    add(
        "--file",
        type=Path,
        metavar="PATH",
        help="the test file, within the folder (default: test_fusion.py among its tests)",
    )


def main(options: argparse.Namespace) -> int:
    root: Path = options.folder
    if not root.is_dir():
        raise UsageError(f"there is no folder {str(root)!r}")
    test = options.file or _tests_folder(root) / "test_fusion.py"
    if test.suffix != ".py":
        raise UsageError(f"pytest would not collect {str(test)!r}: name a .py file")
    if _create(root / test, _FIRST_TEST.read_text()):
        print(f"wrote {root / test}")
    elif (root / test).is_file() and (root / test).read_bytes() == _FIRST_TEST.read_bytes():
        print(f"{root / test} is already there")
    else:
        raise UsageError(f"{root / test} exists, and is left as it is: name another with --file")
    # Without a root, where the golden files are would depend on where pytest is started.
    if not _has_pytest_root(root) and _create(root / "pyproject.toml", _PYPROJECT):
        print(f"wrote {root / 'pyproject.toml'}")
    steps = [
        ["pytest", str(root / test), "--update-golden"],
        ["pytest", str(root / test)],
        ["fusecheck", "explain", f"{root / test}:norm_seam", "--world-size", "4"],
    ]
    print("record its plans, check them, and look at one:", *map(shlex.join, steps), sep="\n  ")
    return 0


def _create(path: Path, text: str) -> bool:
    """Create a file, or return False if anything has that name already."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise UsageError(f"{path.parent} is not a folder: name another place with --file") from None
    try:
        with open(path, "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        return False
    return True


def _has_pytest_root(folder: Path) -> bool:
    """Errs towards yes: a new pyproject.toml would also change how pip builds a setup.py."""
    folders = (folder.resolve(), *folder.resolve().parents)
    return any(
        os.path.lexists(f / name) for f in folders for name in (*_PYTEST_CONFIGS, "setup.py")
    )


def _tests_folder(root: Path) -> Path:
    """Where a plain `pytest` will find the test."""
    for name in (*_testpaths(root), "tests", "test"):
        if (root / name).is_dir():
            return Path(name)
    return Path("tests")


def _testpaths(root: Path) -> list[str]:
    for name, section in _PYTEST_CONFIGS.items():
        # A file that is missing or broken names no folder, and pytest reports the latter itself.
        with suppress(
            OSError, ValueError, LookupError, TypeError, AttributeError, configparser.Error
        ):
            paths = _read_testpaths(root / name, section)
            return shlex.split(paths) if isinstance(paths, str) else [*map(str, paths)]
    return []


def _read_testpaths(file: Path, section: str) -> str | list[str]:
    text = file.read_text(encoding="utf-8-sig")
    if file.suffix != ".toml":
        parser = configparser.ConfigParser(interpolation=None)
        parser.read_string(text)
        return parser[section]["testpaths"]
    table = tomllib.loads(text)
    for key in section.split("."):
        table = table[key]
    return table.get("ini_options", table)["testpaths"]
