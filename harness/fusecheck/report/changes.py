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
    return [
        f"{title.format(len(pieces))} {wholes[whole][0]}"
        + "".join(f"\n  {link} {parts[piece][0]}" for piece in pieces)
        for whole, pieces in coverings([ops for _, ops in wholes], [ops for _, ops in parts])
    ]


def coverings(wholes: list[set[str]], parts: list[set[str]]) -> list[tuple[int, list[int]]]:
    """The positions of each whole whose ops are spread over several parts, and of those parts."""
    found, free = [], list(range(len(parts)))
    for position, ops in enumerate(wholes):
        pieces, covered = list[int](), set[str]()
        # A kernel that is cut loose may gain an op or two, such as a copy.
        fitting = [at for at in free if 2 * len(parts[at] & ops) > len(parts[at] - {"copy"})]
        for at in fitting:
            follows = pieces and at == pieces[-1] + 1 and parts[at] != parts[pieces[0]]
            spare = len(free) - len(pieces) >= len(wholes) - position
            if not parts[at] & ops <= covered or (follows and spare):
                pieces.append(at)
                covered |= parts[at]
        free = [at for at in free if at not in pieces]
        if len(pieces) > 1:
            found.append((position, pieces))
    return found
