"""A step: all that one rank asks of its GPU, in order, and the memory that it holds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from .launch import Launch
from .serving import Serving


@dataclass
class Event:
    """One launch outside the graphs, or one run of a graph."""

    launch: Launch | None = None
    graph: int | None = None
    """A position in `RankPlan.graphs`."""
    stream: int = 0
    """0 is the default stream. The others are numbered as the step first uses them."""
    overlapped: bool = False
    """Whether a graph, a matmul or the like can run beside it. Only for a collective, a copy,
    or such work on a stream other than the default one.
    """
    sizes: dict[str, int] = field(default_factory=dict)
    """The graph's dynamic sizes in this run, where they are not those of `Graph.examples`."""
    is_replayed: bool = False
    """Whether the program replays the graph from a CUDA graph of its own."""


@dataclass(frozen=True)
class Inputs:
    """The tensors that a step reads, but does not compute: its batch, its weights and the like."""

    tensors: int
    elements: int


@dataclass
class Held:
    """The memory of one kind, from one line, that is alive at the step's peak."""

    kind: str
    bytes: int
    source: str | None


@dataclass
class Memory:
    peak_bytes: int
    reserved_bytes: int
    """What `torch.cuda.max_memory_allocated` and `max_memory_reserved` would say of the step."""
    tensor_bytes: int
    """The peak without the allocator's rounding and the libraries' workspaces."""
    fits: bool
    capacity: int = 0
    """The device's memory, less what its driver takes."""
    by_kind: dict[str, int] = field(default_factory=dict)
    by_line: list[Held] = field(default_factory=list, repr=False)
    """What each line holds at the peak, the largest first."""
    curve: list[list[int]] = field(default_factory=list, repr=False)
    """The allocated bytes over the step, thinned out. A point has a position in the step's order,
    the number of that graph's launches that have run, and the bytes.
    """

    def __post_init__(self) -> None:
        if any(len(point) != 3 for point in self.curve):
            raise ValueError("each point of a memory curve must have three numbers")


@dataclass
class Timing:
    """One kernel of a profile. Its times are microseconds from the step's start."""

    issued: float
    start: float
    end: float
    part: str
    callers: list[tuple[str, int]]
    """The ops around its launch, each with a number of its own. The outermost is first."""


@dataclass
class Profile:
    microseconds: float
    kernels: list[Timing] = field(repr=False)
    """A timing for each position of the step's order."""


@dataclass
class Step:
    events: list[Event] = field(repr=False)
    """Each distinct event, once."""
    order: list[int] = field(repr=False)
    """The step's sequence, as positions in `events`."""
    waits: list[list[int]] = field(default_factory=list, repr=False)
    """Pairs of positions in `order`: an event, and one on another stream that it waits for."""
    memory: Memory | None = None
    """The step's memory, or None on the CPU."""
    found_by: str = ""
    """How the step was found: `call`, `optimiser`, `marker`, `repeats` or `whole run`."""
    further: list[Launch] = field(default_factory=list, repr=False)
    """The launches outside the graphs that a workload's other calls make, and this one does not."""
    left_out: list[str] = field(default_factory=list)
    """What ran, but belongs to no steady step."""
    unseen: list[str] = field(default_factory=list)
    """What may run, but could not be recorded."""
    is_partial: bool = False
    """True if whole launches may be missing, and not only what a custom op does inside."""
    inputs: Inputs | None = None
    host_ops: int = 0
    """The ops that launch nothing, such as views. They take the host's time."""
    profile: Profile | None = None
    """Set where the step is read from a profiler's trace."""
    serving: Serving | None = None
    """Set for the step of an inference server."""

    def __post_init__(self) -> None:
        if self.order and not 0 <= min(self.order) <= max(self.order) < len(self.events):
            raise ValueError("a step's order names an event that it lacks")
        if any((x.launch is None) == (x.graph is None) for x in self.events):
            raise ValueError("an event of a step must be either a launch or a graph")
        if any(len(pair) != 2 for pair in self.waits):
            raise ValueError("a step's waits must be pairs")
        if self.profile and len(self.profile.kernels) != len(self.order):
            raise ValueError("a step's profile must time each of its launches")

    @classmethod
    def of(cls, events: Iterable[Event]) -> "Step":
        """Build a step.

        Events count as one if they have the very same launch, or the same graph.
        """
        positions: dict[tuple[object, ...], int] = {}
        step = cls([], [])
        for x in events:
            key = id(x.launch), x.graph, x.stream, x.overlapped, x.is_replayed, *x.sizes.items()
            if key not in positions:
                positions[key] = len(step.events)
                step.events.append(x)
            step.order.append(positions[key])
        return step

    def in_order(self) -> Iterator[Event]:
        return map(self.events.__getitem__, self.order)

    def eager_launches(self) -> list[Launch]:
        return [event.launch for event in self.in_order() if event.launch]

    def eager_and_further(self) -> list[Launch]:
        return [*self.eager_launches(), *self.further]


def fullest_memory(steps: Iterable[Step]) -> Memory | None:
    memories = (step.memory for step in steps if step.memory)
    return max(memories, key=lambda x: (not x.fits, x.tensor_bytes), default=None)
