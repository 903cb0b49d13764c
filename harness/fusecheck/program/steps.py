"""Telling where one optimiser step of a program ends."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any
from weakref import WeakSet

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ..common.patches import Patches


class Steps:
    """A step ends when every optimiser has stepped, or when one steps again."""

    def __init__(self, patches: Patches, on_step: Callable[[int, list[int]], None]) -> None:
        """`on_step` gets the step's number, and how often each graph ran in it."""
        self._on_step = on_step
        self._optimisers: WeakSet[Optimizer] = WeakSet()
        self._stepped: WeakSet[Optimizer] = WeakSet()
        self._number = 0
        self._compiled_step_ran = False
        self.calls: list[int] = []
        """How often each graph has run since the program began."""
        self._at_start: list[int] = []
        self._at_last_optimiser: list[int] = []
        patches.wrap(Optimizer, "__init__", self._register)
        patches.callback(register_optimizer_step_post_hook(self._after_optimiser).remove)

    def count_call(self, graph: int) -> None:
        self.settle()
        self.calls += [0] * (graph + 1 - len(self.calls))
        self.calls[graph] += 1

    def settle(self) -> None:
        """End the step that a compiled optimiser has made."""
        if self._compiled_step_ran:
            self._compiled_step_ran = False
            self._end(list(self.calls))

    def _register(
        self, stock: Callable[..., None], optimiser: Any, *args: Any, **kwargs: Any
    ) -> None:
        stock(optimiser, *args, **kwargs)
        self._optimisers.add(optimiser)

    def _after_optimiser(self, optimiser: Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():  # Anything more would break the program's graph.
            self._compiled_step_ran = True
            return
        self._note(optimiser)

    @torch._disable_dynamo
    def _note(self, optimiser: Optimizer) -> None:
        if optimiser in self._stepped:
            self._optimisers &= self._stepped  # The others are not in use.
            self._end(self._at_last_optimiser)
        self._stepped.add(optimiser)
        self._at_last_optimiser = list(self.calls)
        if self._stepped >= self._optimisers:
            self._end(self._at_last_optimiser)

    def _end(self, totals: list[int]) -> None:
        calls = [now - then for now, then in zip_longest(totals, self._at_start, fillvalue=0)]
        self._at_start, self._number = totals, self._number + 1
        self._stepped.clear()
        self._on_step(self._number, calls)
