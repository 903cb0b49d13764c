"""A long outline as its distinct lines, each with a label, and the order of the labels.

Layers repeat neither exactly nor with one period, so folding runs of whole lines would leave
hundreds. This form is short whatever the order is, and loses nothing.
"""

import re
import textwrap
from collections import Counter
from collections.abc import Container, Iterator, Sequence

from ..common.sequences import runs

Numbered = tuple[int, str]
"""A line, after its number in the file."""

_SHORT = 32
"""An outline of up to this many lines reads best as it is."""
_LONGEST = 1_000_000
_ORDER = "order: "
_ENTRY = re.compile(r"([a-z]\d+) +(\d{1,9})x (.+)")
_TOKEN = re.compile(r"(\d{1,9})x\(|\w+|\S")


class Unreadable(Exception):
    def __init__(self, number: int, problem: str) -> None:
        self.number, self.problem = number, problem


def fold(outline: str) -> str:
    """`outline` itself, if it is short or repeats little."""
    lines = outline.split("\n")
    times = Counter(lines)
    if len(lines) <= _SHORT or 4 * len(times) > 3 * len(lines):
        return outline
    # Counted by kind, so that a new line renames few of the others.
    labels, taken = {}, Counter[str]()
    for line in times:
        letter = line[2] if line.startswith("  ") else "g"
        taken[letter] += 1
        labels[line] = f"{letter}{taken[letter]}"
    entries = [f"{label:<3} {times[line]:>4}x {line}" for line, label in labels.items()]
    order = " ".join(_repeats([labels[line] for line in lines]))
    wrapped = textwrap.wrap(_ORDER + order, 100, subsequent_indent=" " * len(_ORDER))
    return "\n".join([*entries, *wrapped])


def _repeats(labels: Sequence[str]) -> Iterator[str]:
    for run in runs(labels):
        block = labels[run.start : run.start + run.length]
        if run.times > 1 and run.length * run.times > 2:
            yield f"{run.times}x({' '.join(_repeats(block))})"
        else:
            yield from [*block] * run.times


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
                if start + (len(order) - start) * times > _LONGEST:
                    raise Unreadable(number, f"the order has more than {_LONGEST:,} launches")
                order[start:] *= times
            else:
                raise Unreadable(number, f"cannot read {token[0][:60]!r} in the order")
    if opened:
        raise Unreadable(lines[-1][0], "the order lacks a closing bracket")
    return order
