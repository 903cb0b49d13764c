"""Small pieces of messages and reports."""

import os
import re
from collections.abc import Iterable


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def listed(names: Iterable[str], limit: int = 6) -> str:
    shown = [*names]
    return ", ".join(shown[:limit]) + f" and {len(shown) - limit} more" * (len(shown) > limit)


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    return f"rank{'' if len(numbers) == 1 else 's'} {', '.join(numbers)}"


def megabytes(size: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(size) >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"


def duration(microseconds: float) -> str:
    for unit, scale in (("s", 1e6), ("ms", 1e3)):
        if abs(microseconds) >= scale:
            return f"{microseconds / scale:.2f} {unit}"
    return f"{microseconds:.1f} us"


def short_path(path: str) -> str:
    return min(path, os.path.relpath(path), key=len) if os.path.isabs(path) else path


def short_source(source: str) -> str:
    """`file:line: text` with the file as seen from here, or from its package's top."""
    found = re.match(r"(.*?)(:\d+: .*)", source, re.DOTALL)
    if not found:
        return source
    return short_path(found[1].rpartition("site-packages/")[2]) + found[2]


_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text from a log or a source file must not steer the terminal."""
    return _CONTROL.sub("?", text)
