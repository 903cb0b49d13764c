"""Changed plans as Markdown, for a pull request."""

import html
from collections.abc import Iterable

from ..common.markdown import code, fenced, one_line, plain, row, within
from ..common.text import count, printable
from .verdict import Proposal, in_order, tally

# Together they stay under the 65,536 characters of a comment on GitHub.
_TABLE_LENGTH, _DETAILS_LENGTH = 25_000, 35_000


def summary(proposals: Iterable[Proposal]) -> str:
    changes = in_order(proposals)
    if not changes:
        return "### fusecheck: no plan changed\n"
    rows = list(within(map(_row, changes), _TABLE_LENGTH))
    parts = [
        f"### fusecheck: {tally(changes)}",
        "\n".join(
            ["| | Plan | torch | Change | Kernels, traffic |", "|---|---|---|---|---|", *rows]
        ),
    ]
    if len(rows) < len(changes):
        parts.append(f"And {count(len(changes) - len(rows), 'more change')}.")
    parts += within((_details(x) for x in changes if str(x.verdict)), _DETAILS_LENGTH)
    return printable("\n\n".join(parts)) + "\n"


def _row(change: Proposal) -> str:
    verdict = change.verdict
    label = f"**{verdict.label}**" if verdict.label == "regression" else verdict.label
    what = plain(verdict.summary) + f" at {code(verdict.source)}" * bool(verdict.source)
    return row(label, code(change.title), change.release, what, verdict.totals)


def _details(change: Proposal) -> str:
    name = html.escape(one_line(change.title))
    # Indented, so that a reason's line is not coloured as a line of the diff.
    text = "\n".join([*(f" {line}" for line in change.verdict.reasons), change.verdict.diff])
    return (
        f"<details><summary>{change.verdict.label}: <code>{name}</code>, torch {change.release}"
        f"</summary>\n\n{fenced(text, 'diff')}\n\n</details>"
    )
