"""What an inference server's step holds beyond its launches: its batch, and the layers left out."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Batch:
    requests: int
    tokens: int
    """The new tokens of all requests together."""
    context: int
    """The tokens that each request attends to, its new ones included."""

    @property
    def is_decode(self) -> bool:
        return self.tokens < self.requests * self.context


@dataclass(frozen=True)
class Attention:
    """One rank's part of a layer's attention."""

    heads: int
    key_heads: int
    head: int
    window: int
    """The size of the sliding window, or 0 if the layer attends to the whole context."""
    cache_bytes: int
    """The bytes of the KV cache for each token."""
    prefill_head: int = 0
    """Set for latent attention, whose prefill expands the keys to one for each head."""


@dataclass(frozen=True)
class Experts:
    """One rank's part of a layer's mixture of experts."""

    local: int
    everywhere: int
    chosen: int
    """The number of experts that each token chooses."""
    elements: int
    bytes: int
    """The elements and the bytes of one expert's weights."""
    shared_bytes: int
    """The bytes of the experts that every token goes through."""
    replicas: int
    """The data-parallel ranks whose tokens meet here."""


@dataclass(frozen=True)
class Layer:
    stands_for: int
    """How many layers of the whole model this one stands for, itself included."""
    attention: Attention | None = None
    experts: Experts | None = None


@dataclass
class Serving:
    batch: Batch
    layers: list[Layer] = field(repr=False)
    """The layers that were built, in their order."""
    schedules_ahead: bool = False
    """Whether the host prepares the next step while this one runs."""
