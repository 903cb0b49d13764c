"""What changed between two outlines."""

from ..common.sequences import align

_LINES = 30


def short_diff(before: str, after: str) -> str:
    """A diff with one line of context. A change that recurs, as in every layer, is shown once."""
    old, new = before.splitlines(), after.splitlines()
    places: dict[tuple[str, ...], list[slice]] = {}
    for same, olds, news in align(old, new):
        if not same:
            edit = (*(f"-{line}" for line in old[olds]), *(f"+{line}" for line in new[news]))
            places.setdefault(edit, []).append(olds)
    lines: list[str] = []
    shown = 0
    for edit, (first, *others) in places.items():
        lines += ["  ..."] * (bool(lines) and first.start - 1 > shown)
        lines += (f" {line}" for line in old[max(shown, first.start - 1) : first.start])
        lines += edit
        lines += (f" {line}" for line in old[first.stop : first.stop + 1])
        lines += [f"  (the same change in {1 + len(others)} places)"] * bool(others)
        shown = first.stop + 1
    if len(lines) > _LINES:
        lines[_LINES:] = [f"  and {len(lines) - _LINES} more lines"]
    return "\n".join(lines)
