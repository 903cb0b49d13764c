"""Telling where one step of a program ends, by its optimisers or by its own word."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any
from weakref import WeakSet

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ..capture.memory.ledger import OPTIMISER_STATE, PARAMETERS, Buffer
from ..capture.step import ops
from ..capture.step.tape import Tape
from ..common.patches import Patches


@dataclass(frozen=True)
class Ending:
    number: int
    calls: list[int]
    """How often each graph has run since the step before."""
    position: int
    """On the tape."""
    found_by: str


class Steps:
    """A step ends when every optimiser has stepped, or when one steps again."""

    def __init__(self, patches: Patches, tape: Tape, on_step: Callable[[Ending], None]) -> None:
        self._tape, self._on_step = tape, on_step
        self._optimisers: WeakSet[Optimizer] = WeakSet()
        self._stepped: WeakSet[Optimizer] = WeakSet()
        self._number = 0
        self._compiled_step_ran = self._is_marked = False
        self.calls: list[int] = []
        """How often each graph has run since the program began."""
        self.set_up_until: int | None = None
        """The tape's position when the last optimiser was made."""
        self._at_start: list[int] = []
        self._at_last_optimiser: tuple[list[int], int] = [], 0
        patches.wrap(Optimizer, "__init__", self._register)
        patches.callback(register_optimizer_step_post_hook(self._after_optimiser).remove)

    def count_call(self, graph: int) -> None:
        self.settle()
        self.calls += [0] * (graph + 1 - len(self.calls))
        self.calls[graph] += 1

    def settle(self) -> None:
        """End the step that a compiled optimiser has made."""
        if self._compiled_step_ran and not self._is_marked:
            self._compiled_step_ran = False
            self._end(list(self.calls), self._tape.position, "optimiser")

    @torch._disable_dynamo
    def mark(self) -> None:
        """From the program's first word on, its optimisers no longer end a step."""
        was_marked, self._is_marked = self._is_marked, True
        if was_marked or not self._number:
            self._end(list(self.calls), self._tape.position, "marker")
        else:  # An optimiser has ended this step already, and what followed it is no whole step.
            self._at_start = list(self.calls)
            self._tape.drop_until(self._tape.position)

    def _register(
        self, stock: Callable[..., None], optimiser: Any, *args: Any, **kwargs: Any
    ) -> None:
        stock(optimiser, *args, **kwargs)
        self._optimisers.add(optimiser)
        self.set_up_until = self._tape.position

    def _after_optimiser(self, optimiser: Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():  # Anything more would break the program's graph.
            self._compiled_step_ran = True
            return
        self._note(optimiser)

    @torch._disable_dynamo
    def _note(self, optimiser: Optimizer) -> None:
        if self._is_marked:
            return
        if optimiser in self._stepped:
            # The optimisers that have not stepped are not in use.
            self._optimisers &= self._stepped
            self._end(*self._at_last_optimiser, "optimiser")
        self._stepped.add(optimiser)
        self._at_last_optimiser = list(self.calls), self._tape.position
        if self._stepped >= self._optimisers:
            self._end(*self._at_last_optimiser, "optimiser")

    def _end(self, totals: list[int], position: int, found_by: str) -> None:
        calls = [now - then for now, then in zip_longest(totals, self._at_start, fillvalue=0)]
        self._at_start, self._number = totals, self._number + 1
        self._name_buffers()
        self._stepped.clear()
        self._on_step(Ending(self._number, calls, position, found_by))

    def _name_buffers(self) -> None:
        for optimiser in {*self._optimisers, *self._stepped}:
            # A wrapper, such as accelerate's, need not have called the base's `__init__`.
            groups, state = (getattr(optimiser, name, ()) for name in ("param_groups", "state"))
            for buffer in self._buffers([group["params"] for group in groups]):
                buffer.kind = PARAMETERS
            for buffer in self._buffers(state):
                buffer.kind = buffer.kind if buffer.kind == PARAMETERS else OPTIMISER_STATE
                buffer.is_lasting |= self._number == 1

    def _buffers(self, tensors: Any) -> Iterator[Buffer]:
        for tensor in ops.leaves(tensors):
            if isinstance(tensor, torch.Tensor) and hasattr(tensor, "__tensor_flatten__"):
                yield from self._buffers(
                    [getattr(tensor, x) for x in tensor.__tensor_flatten__()[0]]
                )
            elif ops.is_dense(tensor):
                yield from filter(None, [self._tape.ledger.buffer_of(tensor.untyped_storage())])
