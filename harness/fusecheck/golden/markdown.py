"""Changed plans as Markdown, for a pull request."""

import html
import re
from collections.abc import Iterable, Iterator

from ..common.text import count, printable
from .verdict import Proposal, in_order, tally

# Together they stay under the 65,536 characters of a comment on GitHub.
_TABLE_LENGTH, _DETAILS_LENGTH = 25_000, 35_000


def summary(proposals: Iterable[Proposal]) -> str:
    changes = in_order(proposals)
    if not changes:
        return "### fusecheck: no plan changed\n"
    rows = list(_within(map(_row, changes), _TABLE_LENGTH))
    parts = [
        f"### fusecheck: {tally(changes)}",
        "\n".join(
            ["| | Plan | torch | Change | Kernels, traffic |", "|---|---|---|---|---|", *rows]
        ),
    ]
    if len(rows) < len(changes):
        parts.append(f"And {count(len(changes) - len(rows), 'more change')}.")
    parts += _within((_details(x) for x in changes if str(x.verdict)), _DETAILS_LENGTH)
    return printable("\n\n".join(parts)) + "\n"


def _within(texts: Iterable[str], length: int) -> Iterator[str]:
    for text in texts:
        if (length := length - len(text) - 2) < 0:
            return
        yield text


def _row(change: Proposal) -> str:
    verdict = change.verdict
    label = f"**{verdict.label}**" if verdict.label == "regression" else verdict.label
    name = _one_line(change.title)
    ticks = _ticks(name, 1)
    cells = label, f"{ticks} {name} {ticks}", change.release, verdict.summary, verdict.totals
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _details(change: Proposal) -> str:
    name = html.escape(_one_line(change.title))
    # Indented, so that a reason's line is not coloured as a line of the diff.
    text = "\n".join([*(f" {line}" for line in change.verdict.reasons), change.verdict.diff])
    ticks = _ticks(text, 3)
    return (
        f"<details><summary>{change.verdict.label}: <code>{name}</code>, torch {change.release}"
        f"</summary>\n\n{ticks}diff\n{text}\n{ticks}\n\n</details>"
    )


def _one_line(text: str) -> str:
    return " ".join(text.encode(errors="backslashreplace").decode().splitlines())


def _ticks(text: str, least: int) -> str:
    """A delimiter that `text` cannot close."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
