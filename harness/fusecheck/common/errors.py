"""Failures whose message is the whole report, so that no traceback of ours is shown with them."""

import difflib
from collections.abc import Iterable


class FusecheckError(Exception):
    """A workload failed, or a file is damaged."""


class UsageError(FusecheckError):
    """The request is wrong: an unknown workload, parameter, option or target."""


class RankError(FusecheckError):
    """A rank raised, crashed, hung or computed a wrong result."""

    def __init__(self, rank: int, what: str, details: str = "") -> None:
        super().__init__(rank, what, details)
        self.rank, self.what, self.details = rank, what, details

    def __str__(self) -> str:
        return f"{self.what}\nrank at fault: {self.rank}\n{self.details}".rstrip()


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about a misspelt name."""
    known = sorted(known)
    if close := difflib.get_close_matches(name, known, n=1):
        return f"; did you mean {close[0]!r}?"
    return f"; there are: {', '.join(known)}" if 0 < len(known) <= 40 else ""
