"""What is known about one rank during a job."""

from dataclasses import dataclass, field

from ..targets.outcome import Done, Raised


@dataclass
class Died:
    status: int | None
    """The exit status, negative for a signal, or None if unknown."""
    at: float


@dataclass
class Snapshot:
    """Where a rank that has not finished is."""

    stack: str = ""
    responsive: bool = False
    issued: dict[tuple[int, ...], int] = field(default_factory=dict)
    """How many collectives it has begun, for each group."""
    barriers: int = 0
    waiting: bool = False
    """Whether the stack shows it waiting for other ranks."""


@dataclass
class Status:
    state: Done | Raised | Died | Snapshot | None
    """None from a rank that has started and is ready."""
    output: str = ""
    printed: int = 0
    """The bytes that it printed, of which `output` has the first and the last."""
