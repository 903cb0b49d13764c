"""What changed between two outlines."""

from .align import align

_LINES = 30


def short_diff(before: str, after: str) -> str:
    """Each change between its neighbours. One that recurs, as in every layer, is shown once."""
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
