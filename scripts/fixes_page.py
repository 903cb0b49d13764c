"""The manual's page on the fixes, made from their docstrings and the registry."""

import re

from fusecheck.scheduler.registry import FIXES, Fix
from scripts.matrix import CHECKOUT

PAGE = CHECKOUT / "docs" / "fixes.md"
_HEAD = """\
# The fixes

<!-- Made by `nox -s defects -- --write` from scheduler/registry.py and the fixes' docstrings. -->

What [the fixed scheduler](scheduler.md) repairs. [Torch releases](releases.md) shows which release
has which defect. Memory figures come from the code generated for the `h100` target.

| Fix | Purpose | Applies to torch |
|---|---|---|
"""
_LABEL = re.compile(r"^([A-Z][a-z]+(?: [a-z]+){0,2}):", re.MULTILINE)
_UPSTREAM = re.compile(r"\b(pytorch|torchtitan|vllm)#(\d+)")
_OWNERS = {"pytorch": "pytorch", "torchtitan": "pytorch", "vllm": "vllm-project"}


def page() -> str:
    fixes = sorted(FIXES, key=lambda fix: (fix.purpose, fix.name))
    return _HEAD + "".join(map(_row, fixes)) + "".join(map(_section, fixes))


def _row(fix: Fix) -> str:
    first, last = (".".join(map(str, release or ())) for release in (fix.first, fix.last))
    span = " ".join(filter(None, [first and f"from {first}", last and f"to {last}"])) or "all"
    return f"| [`{fix.name}`](#{fix.name}) | {fix.purpose} | {span} |\n"


def _section(fix: Fix) -> str:
    text = _UPSTREAM.sub(_link, _LABEL.sub(r"**\1:**", fix.explanation))
    return f"\n## {fix.name}\n\n{text}\n"


def _link(found: re.Match[str]) -> str:
    return f"[{found[0]}](https://github.com/{_OWNERS[found[1]]}/{found[1]}/issues/{found[2]})"
