"""Expectations in a test's source.

expecttest rewrites a file as each test runs, so parallel workers undo each other's edits. Here the
tests only report what they saw, and one process has expecttest make all edits at the end.
"""

import ast
import hashlib
import io
import string
import textwrap
import tokenize
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..errors import UsageError
from ..files import locked, write_atomically


@dataclass(frozen=True)
class Sighting:
    """The text that one run of an `assert_inline` got, and the literal that is to hold it."""

    file: str
    digest: str
    line: int
    start: int
    end: int
    expected: str
    actual: str


def normal(text: str) -> str:
    return textwrap.dedent(text).strip("\n").rstrip()


def sight(file: str, line: int, expected: str, actual: str) -> Sighting:
    source, _ = _read(Path(file))
    calls = [
        node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call)
        and node.lineno <= line <= (node.end_lineno or line)
        and ast.unparse(node.func).endswith("assert_inline")
    ]
    match calls:
        case [
            ast.Call(args=[_, literal]) | ast.Call(keywords=[*_, ast.keyword("expected", literal)])
        ] if isinstance(literal, ast.Constant) and literal.value == expected:
            start = _offset(source, literal.lineno, literal.col_offset)
            end = _offset(source, literal.end_lineno or line, literal.end_col_offset or 0)
            return Sighting(
                file, _digest(source), line, start, end, normal(expected), normal(actual)
            )
    raise UsageError(f"cannot update {file}:{line}: give assert_inline a string literal of its own")


def apply(sightings: Iterable[Sighting]) -> tuple[int, list[str]]:
    """Rewrite the literals. Returns how many changed, and why any could not."""
    files: dict[str, dict[int, list[Sighting]]] = {}
    for sighting in sightings:
        files.setdefault(sighting.file, {}).setdefault(sighting.start, []).append(sighting)
    changed, problems = 0, []
    for file, literals in files.items():
        edits = []
        for first, *others in literals.values():
            if any(other.actual != first.actual for other in others):
                problems.append(
                    f"{file}:{first.line} was not updated: its tests need different texts there; "
                    "use a golden file for a parametrized test"
                )
            elif first.actual != first.expected:
                edits.append(first)
        if edits and _rewrite(Path(file), edits):
            changed += len(edits)
        elif edits:
            problems.append(f"{file} was not updated: it was edited during the run")
    return changed, problems


def _rewrite(path: Path, edits: list[Sighting]) -> bool:
    with locked(path.parent):
        source, encoding = _read(path)
        if any(edit.digest != _digest(source) for edit in edits):
            return False
        newline = "\r\n" if "\r\n" in source else "\n"
        for edit in sorted(edits, key=lambda edit: -edit.start):
            literal = _literal(edit.actual).replace("\n", newline)
            source = source[: edit.start] + literal + source[edit.end :]
        write_atomically(path, source.encode(encoding))
    return True


def _literal(text: str) -> str:
    import expecttest

    if not set(text) <= set(string.printable) - set("\r\x0b\x0c"):  # expecttest takes no others.
        return ascii(text)
    return expecttest.replace_string_literal('""""""', 1, 1, text)[0]


def _read(path: Path) -> tuple[str, str]:
    content = path.read_bytes()
    encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
    return content.decode(encoding), encoding


def _offset(source: str, line: int, column: int) -> int:
    """`ast` counts columns in UTF-8 bytes."""
    lines = io.StringIO(source, newline="").readlines()
    return sum(map(len, lines[: line - 1])) + len(lines[line - 1].encode()[:column].decode())


def _digest(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()
