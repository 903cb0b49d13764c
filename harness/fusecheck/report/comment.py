"""The report on two plans as Markdown, short enough for a comment on a pull request."""

from collections.abc import Iterator

from ..common.markdown import code, fenced, plain, row, within
from ..common.text import count, printable
from ..plan.change import Change
from .diff import Diff
from .phrases import misfits

# A comment on GitHub may have 65,536 characters.
_CHANGES_LENGTH, _PART_LENGTH, _LINE_LENGTH, _CHANGES_OPEN = 40_000, 5_000, 300, 5


def diff_comment(found: Diff) -> str:
    parts = [f"### fusecheck: {found.outcome}", *(f"**{x}**" for x in misfits(found.after))]
    table = [row("", "Before", "After", "Change"), "|---|--:|--:|--:|"]
    parts.append("\n".join([*table, *(row(*cells) for cells in found.figures())]))
    parts += _as_text([*found.remarks, *found.narrowed.lines()])
    entries = list(within(map(_entry, found.changes), _CHANGES_LENGTH))
    parts += entries[:_CHANGES_OPEN]
    if rest := len(found.changes) - len(entries[:_CHANGES_OPEN]):
        parts += [f"<details><summary>{count(rest, 'more change')}</summary>"]
        parts += entries[_CHANGES_OPEN:]
        left_out = len(found.changes) - len(entries)
        parts += [
            *[f"This comment has no room for {left_out} of them."] * bool(left_out),
            "</details>",
        ]
    parts += ["No change."] * (not found.changes and not found.profile)
    parts += (
        f"{side}: {code(x[:_PART_LENGTH])}"
        for side, x in zip(("Before", "After"), found.titles, strict=True)
    )
    return printable("\n\n".join([*parts, *_as_text(found.notes)])) + "\n"


def failure_comment(message: str) -> str:
    return printable("\n\n".join(["### fusecheck: no verdict", *_as_text([message])])) + "\n"


def _entry(change: Change) -> str:
    time = f": {change.time}" * bool(change.time)
    heading = f"**{change.label}{time}.** {plain(change.summary[:_LINE_LENGTH])}"
    return "\n\n".join([heading, *_as_text([*change.explanation()])])


def _as_text(lines: list[str]) -> Iterator[str]:
    text = "\n".join(line[:_LINE_LENGTH] for each in lines for line in each.splitlines())
    if text:
        yield fenced(text[:_PART_LENGTH] + "\n..." * (len(text) > _PART_LENGTH))
