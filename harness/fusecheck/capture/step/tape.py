"""All that a rank has launched, allocated and freed since its last step ended, in order."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...plan.launch import REPLAYED, SYNCS, Launch
from ..memory import workspaces
from ..memory.ledger import PARAMETERS, WORKSPACES, Buffer, Ledger, Movement
from .fingerprint import Fingerprint

DEFAULT_STREAM = 0
OTHER_THREADS = "the launches of threads that the program has started"
_LONGEST, _DISTINCT_KEPT = 1 << 20, 1 << 16
Captured = tuple[Launch | int, Sequence[Buffer], Mapping[str, int]]


@dataclass(eq=False, slots=True)
class Ran:
    """A launch outside the graphs, or a run of the graph at a position."""

    what: Launch | int
    number: int
    stream: Hashable
    waits_for: tuple[int, ...]
    """The numbers of the launches on other streams that it waits for."""
    weights: tuple[Buffer, ...]
    """The operands that were there before the model first ran."""
    made: tuple[Buffer, ...]
    runs_model: bool
    is_in_backward: bool
    inputs: tuple[Buffer, ...]
    """The operands that no launch has computed."""
    sizes: Mapping[str, int]
    host_ops: int
    """The ops that launched nothing since the launch before."""
    is_replayed: bool


@dataclass(slots=True)
class Entry:
    what: Ran | Movement
    is_evaluation: bool


@dataclass
class Tape:
    is_evaluating: Callable[[], bool] = lambda: False
    entries: list[Entry] = field(default_factory=list)
    first: int = 0
    """The position of the first of `entries` among all that there have been."""
    is_cut: bool = False
    """Whether entries were dropped because there were too many."""
    unseen: dict[str, None] = field(default_factory=dict)
    """The ways in which launches may have escaped the tape."""
    capturing: list[Captured] | None = None
    """What a CUDA graph that the program records has taken so far."""
    fingerprint: Fingerprint = field(default_factory=Fingerprint)
    host_ops: int = 0
    """The ops since the last launch, none of which has launched anything."""
    on_launch: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self.ledger = Ledger(self._add)
        self._latest: dict[Hashable, int] = {}
        self._awaited: dict[Hashable, set[int]] = {}
        self._distinct: dict[str, Launch] = {}
        self._weights_below: int | None = None
        self._cublas_users: set[Hashable] = set()

    @property
    def position(self) -> int:
        return self.first + len(self.entries)

    def drop_until(self, position: int) -> None:
        del self.entries[: max(0, position - self.first)]
        self.first, self.is_cut = max(self.first, position), False

    def begin_launch(self) -> None:
        """Book the storages that have died so far, which belong to the previous launch's phase."""
        self.ledger.settle()
        self.ledger.is_in_backward = torch._C._current_graph_task_id() != -1

    def follow(
        self, tensors: Iterable[Any], stream: Hashable, source: str | None, is_new: bool
    ) -> list[Buffer]:
        buffers = []
        for tensor in tensors:
            buffers.append(self.ledger.follow(tensor, stream, source, is_new))
            if type(tensor) is torch.nn.Parameter or getattr(tensor, "_is_param", False):
                buffers[-1].kind = PARAMETERS
        return buffers

    def add(
        self,
        what: Launch | int,
        stream: Hashable,
        operands: Sequence[Buffer] = (),
        made: Sequence[Buffer] = (),
        runs_model: bool = False,
        sizes: Mapping[str, int] | None = None,
        is_replayed: bool = False,
    ) -> int:
        """Record a launch or a graph's run, and return its number."""
        if self._weights_below is None and (runs_model or isinstance(what, int) or what.is_heavy):
            self._weights_below = min(x.number for x in (*made, self.ledger.new_buffer(None)))
        if self.capturing is not None:
            self.capturing.append((what, operands, sizes or {}))
            return self.ledger.launches
        self.use(operands, stream)
        self.ledger.launches = number = self._latest[stream] = self.ledger.launches + 1
        below = self._weights_below or 0
        weights = tuple(x for x in operands if x.number < below or x.kind == PARAMETERS)
        awaited = tuple(sorted(self._awaited.pop(stream, ())))
        if isinstance(what, Launch):
            what = self._shared(what)
        is_in_backward = self.ledger.is_in_backward
        for buffer in made if operands else ():
            buffer.is_computed = True
        inputs = tuple(x for x in operands if not x.is_computed or x.kind == PARAMETERS)
        ran = what, number, stream, awaited, weights, (*made,), runs_model, is_in_backward
        self._add(Ran(*ran, inputs, sizes or {}, self.host_ops, is_replayed))
        self.host_ops = 0
        if not is_in_backward:
            self.fingerprint.add_launch(what)
        self.on_launch()
        return number

    def replay(self, captured: Iterable[Captured], stream: Hashable) -> None:
        for what, operands, sizes in captured:
            if isinstance(what, Launch):
                (what := replace(what)).add_trait(REPLAYED)
            self.add(what, stream, operands, runs_model=True, sizes=sizes, is_replayed=True)

    def sync(self, op: str, stream: Hashable, source: str | None) -> None:
        self.add(Launch("sync", [op], 0, dtypes=[], traits=[SYNCS], source=source), stream)

    def mark(self, stream: Hashable) -> set[int]:
        """The launches that must have ended before an event that `stream` records now."""
        latest = [self._latest[stream]] if stream in self._latest else []
        return {*latest, *self._awaited.get(stream, ())}

    def wait(self, stream: Hashable, launches: Iterable[int]) -> None:
        self._awaited.setdefault(stream, set()).update(launches)

    def use(self, buffers: Iterable[Buffer], stream: Hashable) -> None:
        """Wait for the collectives on these buffers.

        Native code waits unseen, by now at the latest.
        """
        for buffer in buffers:
            if buffer.collective is not None:
                self.wait(stream, [buffer.collective])
                buffer.collective = None

    def use_workspace(self, launch: Launch, stream: Hashable) -> None:
        if self.ledger.allocator is None:
            return
        # cuBLAS has a handle for each thread, and a backward runs on a thread of its own.
        user = self.ledger.is_in_backward, stream
        if launch.is_matmul and not launch.is_kernel and user not in self._cublas_users:
            self._cublas_users.add(user)
            kept = self.ledger.new_buffer(None, WORKSPACES)
            kept.is_lasting = True
            self.ledger.allocate(kept, workspaces.kept_by_cublas(), stream)
        if size := workspaces.taken_by(launch):
            buffer = self.ledger.new_buffer(launch.source, WORKSPACES)
            self.ledger.allocate(buffer, size, stream)
            self.ledger.release(buffer)

    def _shared(self, launch: Launch) -> Launch:
        """The one shared object for all launches that equal `launch`, since layers repeat."""
        if len(self._distinct) > _DISTINCT_KEPT:
            self._distinct.clear()
        return self._distinct.setdefault(repr(vars(launch)), launch)

    def _add(self, what: Ran | Movement) -> None:
        if len(self.entries) >= _LONGEST:
            self.drop_until(self.first + _LONGEST // 2)
            self.is_cut = True
        self.entries.append(Entry(what, self.is_evaluating()))
