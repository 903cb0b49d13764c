"""Reading the folded sections of formats 2 to 4: distinct lines with labels, and their order."""

import re
from collections import Counter
from collections.abc import Container, Sequence

from .lines import LONGEST, Numbered, Unreadable

_ORDER = "order: "
_ENTRY = re.compile(r"([a-z]\d+) +(\d{1,9})x (.+)")
_TOKEN = re.compile(r"(\d{1,9})x\(|\w+|\S")


def unfold(lines: Sequence[Numbered]) -> Sequence[Numbered]:
    """The lines of the outline. `lines` themselves, if they are not folded."""
    if not lines or not _ENTRY.fullmatch(lines[0][1]):
        return lines
    entries: dict[str, Numbered] = {}
    stated: dict[str, int] = {}
    for at, (number, line) in enumerate(lines):
        if line.startswith(_ORDER):
            order = _expand([(number, line.removeprefix(_ORDER)), *lines[at + 1 :]], stated)
            break
        if not (entry := _ENTRY.fullmatch(line)):
            raise Unreadable(number, f"cannot read {line[:60]!r}")
        if entry[1] in entries:
            raise Unreadable(number, f"two lines have the label {entry[1]}")
        entries[entry[1]], stated[entry[1]] = (number, entry[3]), int(entry[2])
    else:
        raise Unreadable(lines[-1][0], "a folded section has no order")
    found = Counter(order)
    for label, times in stated.items():
        if found[label] != times:
            problem = f"{label} is counted {times}x, but the order has it {found[label]}x"
            raise Unreadable(entries[label][0], problem)
    return [entries[label] for label in order]


def _expand(lines: Sequence[Numbered], known: Container[str]) -> list[str]:
    order: list[str] = []
    opened: list[tuple[int, int]] = []
    for number, line in lines:
        for token in _TOKEN.finditer(line):
            if token[1]:
                opened.append((len(order), int(token[1])))
            elif token[0] in known:
                order.append(token[0])
            elif token[0] == ")" and opened:
                start, times = opened.pop()
                if start + (len(order) - start) * times > LONGEST:
                    raise Unreadable(number, f"the order has more than {LONGEST:,} launches")
                order[start:] *= times
            else:
                raise Unreadable(number, f"cannot read {token[0][:60]!r} in the order")
    if opened:
        raise Unreadable(lines[-1][0], "the order lacks a closing bracket")
    return order
