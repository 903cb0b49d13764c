"""Checks on generated code in the style of LLVM's FileCheck. torch's version would need torch."""

import re
from collections.abc import Iterator
from typing import Any

from ..common.errors import UsageError

_DIRECTIVE = re.compile(r"(?:#\s*)?CHECK(?:-(NOT|NEXT|SAME|DAG)|-COUNT-([1-9]\d*))?:\s*(\S.*)")
_FORMS = "CHECK:, CHECK-NOT:, CHECK-NEXT:, CHECK-SAME:, CHECK-DAG: or CHECK-COUNT-n:"


def mismatch(checks: Any, code: str) -> str | None:
    """Why `code` fails `checks`, which are directives as text or a `torch.testing.FileCheck`."""
    if not isinstance(checks, str):
        try:
            checks.run(code)
        except RuntimeError as error:
            return str(error)
        return None
    done = 0
    unordered: list[re.Match[str]] = []
    banned: list[tuple[str, re.Pattern[str]]] = []
    for line, form, pattern in _directives(checks):
        if form != "DAG" and unordered:
            done, unordered = max(match.end() for match in unordered), []
        if form == "NOT":
            banned.append((line, pattern))
            continue
        start, end = _window(form, code, done)
        taken = {match.start() for match in unordered}
        found = next(
            (m for m in pattern.finditer(code, start, end) if m.start() not in taken), None
        )
        if found is None:
            return f"no match for {line!r}" + (f" after {_quote(code, done)}" if done else "")
        if problem := _banned(banned, code, done, found.start()):
            return problem
        banned = []
        if form == "DAG":
            unordered.append(found)
        else:
            done = found.end()
    return _banned(banned, code, done, len(code))


def _directives(checks: str) -> Iterator[tuple[str, str | None, re.Pattern[str]]]:
    lines = [line.strip() for line in checks.splitlines() if line.strip()]
    if not lines:
        raise UsageError(f"no checks given; write lines that start with {_FORMS}")
    for line in lines:
        if not (directive := _DIRECTIVE.fullmatch(line)):
            raise UsageError(f"{line!r} is not a check; start it with {_FORMS}")
        form, times, text = directive.groups()
        parts = re.split(r"\{\{(.*?)\}\}(?!\})", text)
        regex = "".join(f"(?:{part})" if i % 2 else _literal(part) for i, part in enumerate(parts))
        try:
            pattern = re.compile(regex, re.MULTILINE)
        except re.error as error:
            raise UsageError(f"bad regular expression in {line!r}: {error}") from None
        yield from [(line, form, pattern)] * int(times or 1)


def _literal(text: str) -> str:
    return r"[ \t]+".join(map(re.escape, re.split(r"[ \t]+", text)))


def _window(form: str | None, code: str, done: int) -> tuple[int, int]:
    def line_end(position: int) -> int:
        return end if (end := code.find("\n", position)) >= 0 else len(code)

    if form == "SAME":
        return done, line_end(done)
    if form == "NEXT":
        return line_end(done) + 1, line_end(line_end(done) + 1)
    return done, len(code)


def _banned(
    banned: list[tuple[str, re.Pattern[str]]], code: str, start: int, end: int
) -> str | None:
    for line, pattern in banned:
        if found := pattern.search(code, start, end):
            return f"{line!r} matches {_quote(code, found.start())}"
    return None


def _quote(code: str, position: int) -> str:
    number = code.count("\n", 0, position)
    text = code.split("\n")[number].strip()
    return f"line {number + 1}: {text[:160]}"
