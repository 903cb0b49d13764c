"""What changed between two outlines."""

import difflib
import re

_KERNEL = re.compile(r" +(?!extern|collective)(\w+) +\[(.*)\] (.*) \([\d,]+ bytes\)")
_LINES = 30


def short_diff(before: str, after: str) -> str:
    diff = difflib.unified_diff(before.splitlines(), after.splitlines(), n=1, lineterm="")
    lines = ["  ..." if line.startswith("@@") else line for line in list(diff)[3:]]
    if len(lines) > _LINES:
        lines[_LINES:] = [f"  and {len(lines) - _LINES} more lines"]
    return "\n".join(lines)


def splits_and_merges(before: str, after: str) -> list[str]:
    """A sentence for each kernel that became several, and for several that became one."""
    old, new = before.splitlines(), after.splitlines()
    sentences = []
    for change, i1, i2, j1, j2 in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        if change != "replace":
            continue
        gone, come = _kernels(old[i1:i2]), _kernels(new[j1:j2])
        if len(come) > len(gone):
            sentences += _covered(gone, come, "this kernel split into {}:", "into")
        elif len(come) < len(gone):
            sentences += _covered(come, gone, "this kernel now does the work of {}:", "was ")
    return list(dict.fromkeys(sentences))


def _kernels(lines: list[str]) -> list[tuple[str, set[str]]]:
    matches = filter(None, map(_KERNEL.fullmatch, lines))
    return [(f"{m[1]} [{m[2]}] {m[3]}", set(m[3].split(", "))) for m in matches]


def _covered(
    wholes: list[tuple[str, set[str]]], parts: list[tuple[str, set[str]]], title: str, link: str
) -> list[str]:
    sentences, parts = [], list(parts)
    for whole, ops in wholes:
        pieces, covered = [], set[str]()
        for part in list(parts):
            if part[1] <= ops | {"copy"} and not covered >= ops:
                pieces.append(part[0])
                covered |= part[1]
                parts.remove(part)
        if len(pieces) > 1:
            listed = "".join(f"\n  {link} {piece}" for piece in pieces)
            sentences.append(f"{title.format(len(pieces))} {whole}{listed}")
    return sentences
