"""Checks on generated code, by the LLVM FileCheck that comes with Triton."""

import re
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..common.errors import UsageError

_DIRECTIVE = re.compile(
    r"(?:#\s*)?CHECK(?:(?:-(?:NOT|NEXT|SAME|DAG|LABEL|COUNT-[1-9]\d*))?(?:\{LITERAL\})?:\s*\S.*"
    r"|-EMPTY:)"
)
_FORMS = "CHECK:, or CHECK- and one of NOT:, NEXT:, SAME:, DAG:, LABEL:, EMPTY: and COUNT-n:"
_REGEX = re.compile(r"\{\{.*?\}\}(?!\})|\[\[\$?\w+:.*?\]\](?!\])")
_TOKEN = re.compile(r"\\.|\(\?:|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]])*\]")
# POSIX would take these escapes for plain letters, so a CHECK-NOT with one could never fail.
_CLASSES = {"d": "0-9", "w": "A-Za-z0-9_", "s": "[:blank:]", "t": "\t"}
_MESSAGE_LINES = 9


def mismatch(checks: Any, code: str) -> str | None:
    """Why `code` fails `checks`, which are directives as text or a `torch.testing.FileCheck`."""
    if not isinstance(checks, str):
        try:
            checks.run(code)
        except RuntimeError as error:
            return str(error)
        return None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "checks").write_text(_in_posix_syntax(checks), "utf-8")
        Path(folder, "code").write_text(code, "utf-8", errors="replace")
        command = [_program(), "checks", "--input-file=code", "--allow-empty", "--dump-input=never"]
        done = subprocess.run(command, cwd=folder, env={}, capture_output=True)
    lines = done.stderr.decode(errors="replace").splitlines()
    message = "\n".join([line[:200] for line in lines if line.strip(" ^~")][:_MESSAGE_LINES])
    if done.returncode not in (0, 1):
        raise UsageError(f"FileCheck cannot use these checks: {message}")
    if not done.returncode:
        return None
    if not (fault := re.match(r"checks:(\d+):\d+: error: (.*)", message)):
        return message
    check = _lines(checks)[int(fault[1]) - 1]
    outcome = f"{check!r} matches" if "excluded string" in fault[2] else f"no match for {check!r}"
    return f"{outcome}\n{message}"


def _program() -> str:
    for folder in getattr(find_spec("triton"), "submodule_search_locations", ()):
        if (program := Path(folder, "FileCheck")).exists():
            return str(program)
    raise UsageError("this Triton has no FileCheck: pass a torch.testing.FileCheck as the checks")


def _lines(checks: str) -> list[str]:
    return [line.strip() for line in checks.splitlines() if line.strip()]


def _in_posix_syntax(checks: str) -> str:
    if not (lines := _lines(checks)):
        raise UsageError(f"no checks given; write lines that start with {_FORMS}")
    for line in lines:
        if not _DIRECTIVE.fullmatch(line):  # FileCheck would silently ignore this line.
            raise UsageError(f"{line!r} is not a check; start it with {_FORMS}")
    return "".join(f"{x if '{LITERAL}:' in x else _REGEX.sub(_regex, x)}\n" for x in lines)


def _regex(found: re.Match[str]) -> str:
    return found[0][:2] + _TOKEN.sub(_token, found[0][2:-2]) + found[0][-2:]


def _token(found: re.Match[str]) -> str:
    """Translate one of Python's regex shorthands to POSIX."""
    token = found[0]
    if token == "(?:":
        return "("
    if token[0] == "[":
        return re.sub(r"\\(.)", lambda escape: _members(escape[1]), token)
    if token == r"\b":
        return "([[:<:]]|[[:>:]])"
    if not token[1].isalpha():
        return token
    return f"[{'^' * token[1].isupper()}{_members(token[1].lower())}]"


def _members(letter: str) -> str:
    if letter.isalpha() and letter not in _CLASSES:
        raise UsageError(f"FileCheck's regular expressions have no \\{letter}")
    return _CLASSES.get(letter) or (f"[.{letter}.]" if letter in "[]^-" else letter)
