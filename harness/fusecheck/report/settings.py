"""What a report says of the settings that differ between its two sides."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..common.text import count
from ..plan.settings import Setting

_LISTED = 8


@dataclass
class Narrowed:
    settings: list[Setting]
    """All that differ."""
    sets: list[list[Setting]] | None = None
    """Each makes the change, and no part of one does. None unless that was found out."""
    untried: list[Setting] = field(default_factory=list)
    trials: int = 0
    failed: int = 0
    doubt: str = ""

    def lines(self) -> Iterator[str]:
        total = len(self.settings)
        differ = f"{count(total, 'setting')} {'differs' if total == 1 else 'differ'}"
        if self.sets is None:
            yield from [differ + f", but {self.doubt}" * bool(self.doubt) + ":"] * bool(total)
            yield from _listed(self.settings)
            return
        trials = f" ({count(self.trials, 'trial')})" * bool(self.trials)
        first, *others = self.sets
        if not first:
            which = "those that were tried" if self.untried else "it" if total == 1 else "them"
            yield f"{differ}, but the change happens without {which} too{trials}"
        elif total == 1:
            yield f"{differ}, and it makes the change{trials}:"
        else:
            which = "this one makes" if len(first) == 1 else f"these {len(first)} together make"
            yield f"{differ}, and {which} the change{trials}:"
        yield from _listed(first)
        for other in others:
            yield "so does this one:" if len(other) == 1 else "so do these together:"
            yield from _listed(other)
        if self.untried:
            yield "these could not be set back, so they may have a part in it:"
            yield from _listed(self.untried)
        if self.failed:
            yield f"{count(self.failed, 'trial')} did not compile, so fewer settings may be enough"


def _listed(settings: Sequence[Setting]) -> Iterator[str]:
    yield from (f"  {setting}" for setting in settings[:_LISTED])
    if rest := settings[_LISTED:]:
        yield f"  and {len(rest)} more"
