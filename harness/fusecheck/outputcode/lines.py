"""The lines of a log, as the program wrote them before a container or a terminal wrapped them."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from gzip import BadGzipFile
from pathlib import Path
from typing import IO, Any

from ..common.errors import FusecheckError, UsageError

LONGEST_LINE = 1 << 22
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_TEXT_FIELDS = ("log", "message", "msg", "textPayload", "line", "text", "MESSAGE", "body")
_WRITER_FIELD = re.compile(
    r"(^|[_.])(pod|host|node|container|rank|pid|worker)(_?name|_?id)?$", re.I
)
# Kubernetes' container runtimes cut a long line into parts (P) and its end (F).
_RUNTIME_LINE = re.compile(r"(.*?)\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+) (std(?:out|err)) ([PF]) ")


def read_lines(text: IO[str], file: Path, limit: int) -> Iterator[str]:
    """Yield lines with their ends. One that is longer than `LONGEST_LINE` comes in pieces."""
    read = 0
    try:
        while line := text.readline(LONGEST_LINE):
            if (read := read + len(line)) > limit:  # A pipe or a .gz has no size to check first.
                raise UsageError(too_large(file, "larger", limit))
            yield line
    except (EOFError, BadGzipFile, zlib.error) as error:
        raise FusecheckError(f"{file} is cut short or damaged: {error}") from None


def too_large(path: Path, size: str, limit: int) -> str:
    return f"{path} is {size}, over the limit of {limit >> 30} GiB: keep one rank's lines"


def unwrapped(lines: Iterable[str]) -> Iterator[str]:
    """Yield lines without their ends or their wrapping. A JSON record's writer becomes a prefix."""
    begun: dict[str, str] = {}
    for line in lines:
        if line[0] == "{" and (record := _record(line)):
            writer, channel, text, is_whole = record
        elif " std" in line[:300] and (found := _RUNTIME_LINE.match(line[:400])):
            writer, channel, is_whole = found[1], found[2], found[3] == "F"
            text = line[found.end() :].removesuffix("\n")
        else:
            yield _plain(line.removesuffix("\n"))
            continue
        text = begun.pop(writer + channel, "") + text
        if is_whole or len(text) > LONGEST_LINE:
            yield from (writer + _plain(part) for part in _split(text))
        else:
            begun[writer + channel] = text
    yield from map(_plain, begun.values())


def _split(text: str) -> list[str]:
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n")


def _plain(line: str) -> str:
    return _COLOUR.sub("", line) if "\x1b" in line else line


def _record(line: str) -> tuple[str, str, str, bool] | None:
    try:
        fields = dict(_flattened(json.loads(line)))
    except (ValueError, RecursionError):
        return None
    texts = {name: value for name, value in fields.items() if isinstance(value, str)}
    marked = (name for name, text in texts.items() if "__output_code" in text)
    field = next(marked, None) or next((name for name in _TEXT_FIELDS if name in texts), None)
    if field is None:
        return None
    named = " ".join(f"{k}={v}" for k, v in sorted(fields.items()) if _WRITER_FIELD.search(k))
    # Docker cuts lines at 16 KiB, and only the last part has the line's end.
    is_part = field == "log" and len(texts[field]) > 8000 and not texts[field].endswith("\n")
    return f"[from {named}] " * bool(named), texts.get("stream", ""), texts[field], not is_part


def _flattened(record: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        yield from _flattened(value) if isinstance(value, dict) else [(name, value)]
