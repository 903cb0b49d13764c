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

from ..common.errors import FusecheckError, UsageError
from ..common.files import locked, remove_unfinished, write_atomically
from .verdict import Proposal


@dataclass(frozen=True)
class InlineResult:
    """The text that one run of an `assert_inline` got, and the literal that is to hold it."""

    file: str
    digest: str
    """Of the source without its expectations, so that accepting one leaves the others valid."""
    line: int
    literal: int
    """Which of the file's expectations it is."""
    expected: str
    actual: str


@dataclass(frozen=True)
class _Literal:
    start: int
    end: int
    value: str
    lines: range
    """Those of the whole call."""


def normal(text: str) -> str:
    return textwrap.dedent(text).strip("\n").rstrip()


def locate(file: str, line: int, expected: str, actual: str) -> InlineResult:
    source, _ = _read(Path(file))
    literals = _literals(source)
    match [at for at, literal in enumerate(literals) if line in literal.lines]:
        case [at] if literals[at].value == expected:
            digest = _digest(source, literals)
            return InlineResult(file, digest, line, at, normal(expected), normal(actual))
    raise UsageError(f"cannot update {file}:{line}: give assert_inline a string literal of its own")


def accept(path: Path, proposal: Proposal) -> None:
    assert proposal.literal is not None
    texts = proposal.before or "", proposal.after
    _rewrite(path, [InlineResult(str(path), proposal.digest, 0, proposal.literal, *texts)])


def apply(results: Iterable[InlineResult]) -> tuple[int, list[str]]:
    """Rewrite the literals. Returns how many changed, and why any could not."""
    files: dict[str, dict[int, list[InlineResult]]] = {}
    for result in results:
        files.setdefault(result.file, {}).setdefault(result.literal, []).append(result)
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
        try:
            if edits:
                _rewrite(Path(file), edits)
            changed += len(edits)
        except FusecheckError as error:
            problems.append(str(error))
    return changed, problems


def _rewrite(path: Path, edits: list[InlineResult]) -> None:
    edited = FusecheckError(f"{path} was not updated: it was edited since the test ran")
    try:
        with locked(path.parent):
            source, encoding = _read(path)
            literals = _literals(source)
            digest, newline = _digest(source, literals), "\r\n" if "\r\n" in source else "\n"
            for edit in sorted(edits, key=lambda edit: -edit.literal):
                if edit.digest != digest:
                    raise edited
                old = literals[edit.literal]
                if normal(old.value) not in (edit.expected, edit.actual):
                    raise edited
                new = _literal(edit.actual).replace("\n", newline)
                source = source[: old.start] + new + source[old.end :]
            remove_unfinished(path.parent)
            write_atomically(path, source.encode(encoding))
    except (SyntaxError, UnicodeDecodeError):
        raise edited from None
    except OSError as error:
        raise FusecheckError(f"{path} was not updated: {error.strerror}") from None


def _literals(source: str) -> list[_Literal]:
    lines, found = io.StringIO(source, newline="").readlines(), []
    for node in ast.walk(ast.parse(source)):
        match node:
            case (
                ast.Call(args=[_, ast.Constant(str(value)) as literal])
                | ast.Call(
                    keywords=[*_, ast.keyword("expected", ast.Constant(str(value)) as literal)]
                )
            ) if ast.unparse(node.func).endswith("assert_inline"):
                start = _offset(lines, literal.lineno, literal.col_offset)
                end = _offset(lines, literal.end_lineno or 0, literal.end_col_offset or 0)
                call = range(node.lineno, (node.end_lineno or node.lineno) + 1)
                found.append(_Literal(start, end, value, call))
    return sorted(found, key=lambda literal: literal.start)


def _literal(text: str) -> str:
    import expecttest

    if not set(text) <= set(string.printable) - set("\r\x0b\x0c"):  # expecttest takes no others.
        return ascii(text)
    return expecttest.replace_string_literal('""""""', 1, 1, text)[0]


def _read(path: Path) -> tuple[str, str]:
    content = path.read_bytes()
    encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
    return content.decode(encoding), encoding


def _offset(lines: list[str], line: int, column: int) -> int:
    """`ast` counts columns in UTF-8 bytes."""
    return sum(map(len, lines[: line - 1])) + len(lines[line - 1].encode()[:column].decode())


def _digest(source: str, literals: list[_Literal]) -> str:
    for literal in reversed(literals):
        source = source[: literal.start] + '""' + source[literal.end :]
    return hashlib.sha256(source.encode()).hexdigest()
