"""`[tool.fusecheck]` in the user's pyproject.toml. Every pytest run reads it, so it is light."""

import argparse
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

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
    except OSError:  # The file may be a stranger's, high above the project.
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


def _checked(key: str, value: Any, where: str) -> Any:
    import msgspec  # A project without the table does not pay for this import.

    text = Annotated[str, msgspec.Meta(pattern=r"\A\s*[^\s\0][^\0]*\Z")]
    duration = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
    formula = "a table of ops, each with a number of microseconds or a formula"
    keys: dict[str, tuple[Any, str]] = {
        "golden": (text, "the path of a folder"),
        "target": (text, "a target's name or the path of a description"),
        "timeout": (duration, "a positive number of seconds"),
        "all-ranks": (bool, "true or false"),
        "allow-writes": (list[text], "a list of paths"),
        "prices": (dict[str, text | int | float], formula),
        "unused": (Literal["report", "fail", "ignore"], '"report", "fail" or "ignore"'),
    }
    if key not in keys:
        raise UsageError(f"{where} has no setting {key!r}{suggest(key, keys)}")
    kind, wanted = keys[key]
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError:
        raise UsageError(f"{where}: {key} must be {wanted}, not {value!r}") from None


def _settings(file: Path, table: Any) -> Settings:
    where = f"[tool.fusecheck] in {file}"
    if not isinstance(table, dict):
        raise UsageError(f"{where} must be a table, not {table!r}")
    values = {key.replace("-", "_"): _checked(key, value, where) for key, value in table.items()}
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
