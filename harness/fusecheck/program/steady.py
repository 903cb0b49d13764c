"""Choosing the step that stands for a program's run."""

from dataclasses import dataclass, field

from ..capture.step.assembly import step_of
from ..capture.step.repeats import last_repeat
from ..capture.step.tape import Ran, Tape
from ..plan.step import Step
from .steps import Ending

_KINDS_KEPT = 16


@dataclass
class SteadyStep:
    """The latest of the steps that are made most often. Of rarer ones, the shortest.

    So what a program does only now and then, such as saving or testing its model, is left out.
    """

    tape: Tape
    step: Step | None = None
    graphs_in_steps: set[int] = field(default_factory=set)
    """Those that have run in any step, and not only in set-up or evaluation."""
    _kinds: dict[int, tuple[int, Step]] = field(default_factory=dict)
    """For each sequence of ops, how many steps had it, and the latest of them."""

    def add(self, ending: Ending, set_up_until: int | None) -> None:
        start = self.tape.first
        if ending.number == 1:
            start = self._first_forward(set_up_until or 0, ending.position)
        latest = self._cut(start, ending.position, ending.found_by)
        self.tape.drop_until(ending.position)
        if ending.number == 1:
            latest.left_out.append(
                "all before the first forward. This is the first step, and later ones may differ"
            )
            self.step = latest
            return
        if self.step and self.step.found_by != ending.found_by:
            self._kinds.clear()
        kind = hash(tuple(x.launch.ops[0] if x.launch else "" for x in latest.in_order()))
        self._kinds[kind] = self._kinds.pop(kind, (0, latest))[0] + 1, latest
        ranked = sorted(self._kinds.items(), key=lambda x: (x[1][0], -len(x[1][1].order)))
        for rare, _ in ranked[:-_KINDS_KEPT]:
            del self._kinds[rare]
        self.step = ranked[-1][1][1]

    def find_in_whole_run(self) -> int:
        """For a program that ends no step itself.

        Returns how often it has gone through the same weights, if those are much of all that it
        holds. A loop of its set-up, such as one that quantises each layer, reads few of them again.
        """
        self.tape.ledger.settle()
        if repeat := last_repeat(self.tape):
            self.step = self._cut(repeat.start, repeat.end, "repeats")
            # A prompt's graph runs once, and is worth guarding beside the steps that follow it.
            runs = (x.what.what for x in self.tape.entries if isinstance(x.what, Ran))
            self.graphs_in_steps |= {what for what in runs if isinstance(what, int)}
            return repeat.times if 4 * repeat.weight_bytes > self.tape.ledger.tensor_bytes else 0
        end = self.tape.position
        self.step = self._cut(self._first_forward(0, end), end, "whole run")
        return 0

    def _cut(self, start: int, end: int, found_by: str) -> Step:
        step = step_of(self.tape, start, end, found_by)
        self.graphs_in_steps |= {x.graph for x in step.events if x.graph is not None}
        return step

    def _first_forward(self, set_up_until: int, end: int) -> int:
        """Where the model first runs to be trained, or else where it first runs at all."""
        forwards = [
            (at < set_up_until, entry.is_evaluation, at)
            for at, entry in enumerate(self.tape.entries[: end - self.tape.first], self.tape.first)
            if isinstance(entry.what, Ran) and entry.what.runs_model
        ]
        return min(forwards)[2] if forwards else self.tape.first
