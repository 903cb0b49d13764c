"""What a graph's generated code allocates and frees, read from that code and played into a ledger.

The code of a described GPU is not run, and a real one's allocations bypass the dispatcher.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy

from ...outputcode.module import OutputModule
from ...outputcode.walk import History, walk
from ...plan import Launch
from .ledger import COMMUNICATION, Buffer, Ledger

_SIZES_KEPT = 8


@dataclass
class Buffers:
    """What the compiler knows of a graph's buffers beyond its code."""

    code: str
    inputs: list[str | None]
    """For each input, its symbol if it is a size."""
    examples: Mapping[str, int]
    letters: Mapping[str, str]
    """What the Plan calls each symbol."""
    returned: Mapping[str, sympy.Expr]
    """The bytes of the results that calls allocate on the GPU."""
    sources: Mapping[str, str | None]
    gathered: frozenset[str]
    """The results of collectives."""
    launches: Mapping[int, Launch]
    """The launches, by their positions among the code's calls."""

    def __post_init__(self) -> None:
        self._history_at = functools.lru_cache(_SIZES_KEPT)(self._read_history)

    def history_for(self, inputs: Sequence[Any]) -> History:
        return self._history_at(self._sizes_among(inputs))

    def other_sizes(self, inputs: Sequence[Any]) -> dict[str, int]:
        """The sizes among `inputs` that differ from the examples, by their letters."""
        sizes = (x for x in self._sizes_among(inputs) if x[0] in self.letters)
        return {self.letters[name]: n for name, n in sizes if n != self.examples.get(name)}

    def _sizes_among(self, inputs: Sequence[Any]) -> tuple[tuple[str, int], ...]:
        given = zip(self.inputs, inputs, strict=False)
        return tuple((name, size) for name, size in given if name and type(size) is int)

    def _read_history(self, sizes: tuple[tuple[str, int], ...]) -> History:
        values = {**self.examples, **dict(sizes)}
        returned = {
            name: int(size.xreplace({x: sympy.S(values.get(x.name, 0)) for x in size.free_symbols}))
            for name, size in self.returned.items()
        }
        return walk(OutputModule(self.code), values, returned, len(self.inputs)).history


@dataclass
class GraphRun:
    """One run's memory. It is created before the graph runs, since the graph frees its inputs."""

    buffers: Buffers
    history: History
    inputs: list[Buffer | None]

    def play(
        self,
        ledger: Ledger,
        outputs: Sequence[Any],
        stream: Hashable,
        use_workspace: Callable[[Launch], None],
    ) -> None:
        """Book the run in `ledger`. `outputs` has each returned GPU tensor, and else None."""
        dead, uses = Counter(ledger.take_dead()), Counter(self.inputs)
        inputs = dict(enumerate(self.inputs))
        made: dict[int, Buffer] = {}
        ledger.within_graph = 0
        for action, number in self.history.actions:
            if action == "allocate":
                name, size = self.history.buffers[number]
                kind = COMMUNICATION if name in self.buffers.gathered else ""
                made[number] = ledger.new_buffer(self.buffers.sources.get(name), kind)
                made[number].is_computed = True
                ledger.allocate(made[number], size, stream)
            elif action == "free":
                ledger.release(made.pop(number))
            elif action == "call" and number in self.buffers.launches:
                use_workspace(self.buffers.launches[number])
                ledger.within_graph += 1
            elif action == "drop" and (given := inputs.pop(number)):
                # Two inputs can be views of one storage, which lives until both are dropped.
                uses[given] -= 1
                ledger.let_go([given] * (0 if uses[given] else dead.pop(given, 0)))
        ledger.within_graph = None
        for tensor, (origin, number) in zip(outputs, self.history.outputs, strict=False):
            if tensor is not None and not ledger.buffer_of(storage := tensor.untyped_storage()):
                # A described GPU gives each output a storage of its own, even a view of an input.
                if buffer := origin != "unknown" and (made if origin == "made" else inputs).get(
                    number
                ):
                    ledger.bind(storage, buffer)
                else:
                    ledger.follow(tensor, stream, None, is_new=True).is_computed = True
        ledger.let_go(dead.elements())
        for buffer in made.values():
            if not buffer.holders:
                ledger.release(buffer)
