"""Flags whose names another plugin or a conftest may have too, such as `--update-golden`.

Each is really `--fusion-NAME`. The short name is ours only where nobody else has taken it.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import pytest

SWITCHES = {
    "update-golden": "accept golden files and inline expectations",
    "prune-golden": "after a complete pass, remove unused plans",
    "write-in-ci": "write golden files although CI is set",
    "require-gpu": "stop with an error if there is no usable GPU",
}
PATHS = {
    "golden-summary": "write the run's changed plans as Markdown",
    "html": "write the tests' plans as one page",
}
_NAMES = (*SWITCHES, *PATHS)


def add_options(parser: pytest.Parser, with_short_names: bool) -> None:
    free = free_names(parser) if with_short_names else ()
    for name, purpose in (SWITCHES | PATHS).items():
        kind: dict[str, Any] = {"metavar": "PATH"} if name in PATHS else {"action": "store_true"}
        parser.getgroup("fusecheck").addoption(
            f"--fusion-{name}",
            *[f"--{name}"] * (name in free),
            help=f"{purpose}; also --{name}, unless something else has that name",
            **kind,
        )


def free_names(parser: pytest.Parser) -> list[str]:
    options = (option for group in (parser._anonymous, *parser._groups) for option in group.options)
    taken = {flag for x in options if not x.dest.startswith("fusion_") for flag in x.names()}
    return [name for name in _NAMES if f"--{name}" not in taken]


def spelled_out(arguments: list[str], parser: pytest.Parser) -> Iterator[str]:
    """Expand our short flags. Registering them would break a conftest that is loaded later."""
    ours = {f"--{name}" for name in free_names(parser)}
    for argument in arguments:
        yield f"--fusion-{argument[2:]}" if argument.partition("=")[0] in ours else argument


def path_values(arguments: list[str]) -> list[str]:
    """Values that pytest takes for test paths while it does not know their flags."""
    flags = {f"--{name}" for name in PATHS}
    return [value for flag, value in pairwise(arguments) if flag in flags]


def flag(config: pytest.Config, name: str) -> str:
    """The shortest way to say it in this project."""
    return f"--{name}" if name in free_names(config._parser) else f"--fusion-{name}"
