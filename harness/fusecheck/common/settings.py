"""`[tool.fusecheck]` in the user's pyproject.toml. Every pytest run reads it, so it is light."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .errors import UsageError, suggest

DEFAULT_TIMEOUT = 600.0


class Settings(NamedTuple):
    file: Path | None = None
    golden: Path | None = None
    target: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    all_ranks: bool = False
    unused: str = "report"
    allow_writes: tuple[Path, ...] = ()
    prices: Mapping[str, str] = {}
    """For an op, a formula for its microseconds."""
    has_timeout: bool = False
    """Whether the file sets `timeout`."""


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip()) and "\0" not in value


_KEYS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "golden": ("the path of a folder", _is_text),
    "target": ("a target's name or the path of a description", _is_text),
    "timeout": (
        "a positive number of seconds",
        lambda value: type(value) in (int, float) and 0 < value < sys.float_info.max,
    ),
    "all-ranks": ("true or false", lambda value: isinstance(value, bool)),
    "allow-writes": (
        "a list of paths",
        lambda value: isinstance(value, list) and all(map(_is_text, value)),
    ),
    "prices": (
        "a table of ops, each with a number of microseconds or a formula",
        lambda table: (
            isinstance(table, dict)
            and all(_is_text(x) or type(x) in (int, float) for x in table.values())
        ),
    ),
    "unused": ('"report", "fail" or "ignore"', lambda value: value in ("report", "fail", "ignore")),
}


def load(start: Path) -> Settings:
    """From the nearest file that has the table, in `start` or above it, within the repository."""
    for folder in (start, *start.parents):
        file = folder / "pyproject.toml"
        if (table := _table(file)) is not None:
            return _settings(file, table)
        if os.path.lexists(folder / ".git"):
            break
    return Settings()


def seconds(text: str) -> float:
    """For the flags that override `timeout`."""
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, got {text}")
    return float(text)


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def refuse_in_ci(option: str, insists: bool) -> None:
    """A job that accepted its own results could never fail."""
    if is_on("CI") and not insists:
        raise UsageError(f"CI is set, so {option} writes nothing: add --write-in-ci to insist")


def _table(file: Path) -> Any:
    if not os.path.isfile(file):
        return None
    try:
        content = file.read_bytes()
    except OSError:  # It may be a stranger's, high above the project.
        return None
    if b"fusecheck" not in content:
        return None
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        tools = tomllib.loads(content.decode("utf-8-sig")).get("tool")
    except ValueError as error:
        raise UsageError(f"cannot read {file}: {error}") from None
    return tools.get("fusecheck") if isinstance(tools, dict) else None


def _settings(file: Path, table: Any) -> Settings:
    where = f"[tool.fusecheck] in {file}"
    if not isinstance(table, dict):
        raise UsageError(f"{where} must be a table, not {table!r}")
    for key, value in table.items():
        if key not in _KEYS:
            raise UsageError(f"{where} has no setting {key!r}{suggest(key, _KEYS)}")
        wanted, fits = _KEYS[key]
        if not fits(value):
            raise UsageError(f"{where}: {key} must be {wanted}, not {value!r}")
    values = {key.replace("-", "_"): value for key, value in table.items()}
    if "golden" in values:
        values["golden"] = golden = Path(os.path.normpath(file.parent / values["golden"]))
        if any(map(os.path.isfile, (golden, *golden.parents))) or file.is_relative_to(golden):
            raise UsageError(f"{where}: golden must be a folder of its own, not {golden}")
    if os.sep in (target := values.get("target", "")) or target.endswith(".json"):
        values["target"] = str(file.parent / target)
    paths = (file.parent / Path(path).expanduser() for path in values.get("allow_writes", ()))
    values |= {"allow_writes": tuple(paths), "has_timeout": "timeout" in values}
    # A Plan calls an op by its own name alone, without its library's.
    prices = values.get("prices", {}).items()
    values["prices"] = {re.split(r"::|\.", op)[-1]: str(price) for op, price in prices}
    return Settings(file, **values)
