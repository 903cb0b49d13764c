"""Making a cut as small as it gets while it still shows the same thing."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from .cut import Cut

_FEW_OPS = 12
"""Above this many, whole stretches of ops are taken out before single ones."""


@dataclass(frozen=True)
class Budget:
    trials: int
    seconds: float
    patience: int
    """How many single steps in a row may fail, once the cut has few ops."""


class _Spent(Exception):
    pass


def shrink(
    cut: Cut, shows: Callable[[Cut], bool], budget: Budget, needed: Collection[int] = ()
) -> list[Cut]:
    """Ever smaller cuts for which `shows` held, from `cut` on. Each keeps the `needed` ops."""
    search = _Search(cut, shows, budget, needed)
    with suppress(_Spent):
        search.drop_settings("options")
        search.drop_stretches()
        search.take_single_steps()
        search.drop_settings("checks")
        search.attempt(replace(search.best, has_gradients=False))
    return search.chain


class _Search:
    def __init__(
        self, cut: Cut, shows: Callable[[Cut], bool], budget: Budget, needed: Collection[int]
    ) -> None:
        self.chain, self._shows = [cut], shows
        self._patience = budget.patience
        self._needed = set(needed).intersection(cut.kept)
        self._trials_left, self._deadline = budget.trials, time.monotonic() + budget.seconds

    @property
    def best(self) -> Cut:
        return self.chain[-1]

    def attempt(self, cut: Cut) -> bool:
        if cut == self.best or not cut.kept or not self._needed.issubset(cut.kept):
            return False
        if self._trials_left <= 0 or time.monotonic() > self._deadline:
            raise _Spent
        self._trials_left -= 1
        if has_shown := self._shows(cut):
            self.chain.append(cut)
        return has_shown

    def drop_settings(self, kind: str) -> None:
        """Drop the settings of one kind: all at once if that works, and else by halves."""
        groups = [getattr(self.best, kind)]
        while groups:
            group = groups.pop()
            left: Any = tuple(x for x in getattr(self.best, kind) if x not in group)
            if not self.attempt(replace(self.best, **{kind: left})) and len(group) > 1:
                groups += group[: len(group) // 2], group[len(group) // 2 :]

    def drop_stretches(self) -> None:
        below = set(self._needed)
        for position in self.best.kept:
            if not below.isdisjoint(self.best.listing.nodes[position].operands):
                below.add(position)
        if len(self.best.ends) > 2 and not self.attempt(
            replace(self.best, ends=frozenset(self._needed))
        ):
            self.attempt(replace(self.best, ends=self.best.ends & below))
        length = len(self.best.kept) // 2
        while len(self.best.kept) > _FEW_OPS and length >= _FEW_OPS // 3:
            spare = [x for x in self.best.kept if x not in self._needed]
            for start in reversed(range(0, len(spare), length)):
                if stretch := set(spare[start : start + length]).intersection(self.best.kept):
                    self.attempt(self.best.without(stretch))
            length = min(length, len(self.best.kept)) // 2

    def take_single_steps(self) -> None:
        """The step that takes most away comes first, and one that has failed is not tried again."""
        tried = set[tuple[str, int]]()
        while True:
            steps = [x for x in self.best.single_steps() if _size(x[1]) < _size(self.best)]
            steps = [x for x in steps if x[0] not in tried and self._needed.issubset(x[1].kept)]
            # Returning less is the most likely to work.
            steps.sort(key=lambda step: (step[0][0] != "drop", _size(step[1])))
            for name, cut in steps[: self._patience] if len(self.best.kept) <= _FEW_OPS else steps:
                tried.add(name)
                if self.attempt(cut):
                    break
            else:
                return


def _size(cut: Cut) -> tuple[int, int, int]:
    return len(cut.kept), len(cut.ends), len(cut.inputs)
