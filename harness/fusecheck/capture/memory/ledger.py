"""Which storages are alive on the GPU, real or fake, and what the allocator holds for them."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ..unbacked import number_for
from .allocator import Allocator, Block

PARAMETERS, OPTIMISER_STATE = "parameters", "optimiser state"
COMMUNICATION, WORKSPACES = "communication buffers", "workspaces"
DRIVER_BYTES = 700 << 20
"""What a CUDA context takes for itself and for the libraries' code."""


@dataclass(eq=False, slots=True)
class Buffer:
    """The memory behind one storage, or within a graph. Resizing gives it a new allocation."""

    number: int
    source: str | None
    kind: str = ""
    """The kind of memory, where its use tells it. If empty, the buffer's lifetime decides."""
    is_lasting: bool = False
    """True if a steady step finds it there, although it was made or first seen in this one."""
    allocation: "Allocation | None" = None
    size: int = 0
    width: int = 1
    """The bytes of an element."""
    is_computed: bool = False
    """Whether a launch made it from other tensors on the GPU."""
    holders: int = 0
    released_at: int | None = None
    """The number of launches that had been made when the buffer was released."""
    collective: int | None = None
    """The launch of the asynchronous collective that uses it, until that is waited for."""


@dataclass(eq=False, slots=True)
class Allocation:
    buffer: Buffer
    size: int
    stream: Hashable
    block: Block
    block_size: int
    is_made_in_backward: bool
    is_freed_in_backward: bool | None = None


@dataclass(slots=True)
class Movement:
    """An allocation or its end, and the allocator's state after it."""

    allocation: Allocation
    is_free: bool
    allocated: int
    reserved: int
    tensors: int
    is_overdrawn: bool
    within_graph: int | None
    """If a graph makes it, how many of that graph's launches have run."""


class _Holder(weakref.ref[Any]):
    __slots__ = ("buffer", "key", "size")
    buffer: Buffer
    key: int
    size: int


@dataclass(eq=False)
class Ledger:
    on_movement: Callable[[Movement], None]
    allocator: Allocator | None = None
    """The allocator, which is None until a tensor is on a GPU."""
    live: set[Allocation] = field(default_factory=set)
    peak_allocated: int = 0
    peak_reserved: int = 0
    """The two peaks count from the program's last reset of them."""
    launches: int = 0
    is_in_backward: bool = False
    """Whether the latest launch was part of a backward."""
    tensor_bytes: int = 0
    within_graph: int | None = None
    _holders: dict[int, _Holder] = field(default_factory=dict)
    _dead: deque[_Holder] = field(default_factory=deque)
    """A storage can die at any moment and on any thread, so its end is booked later."""
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def new_buffer(self, source: str | None, kind: str = "") -> Buffer:
        return Buffer(next(self._numbers), source, kind)

    def buffer_of(self, storage: Any) -> Buffer | None:
        holder = self._holders.get(id(storage))
        return holder.buffer if holder is not None and holder() is storage else None

    def follow(self, tensor: Any, stream: Hashable, source: str | None, is_new: bool) -> Buffer:
        """Book a tensor's storage if it is not known, or if its size has changed."""
        storage = tensor.untyped_storage()
        if buffer := self.buffer_of(storage):
            self.resize(storage, stream)
            return buffer
        buffer = self.new_buffer(source if is_new else None)
        buffer.is_lasting, buffer.width = not is_new, tensor.element_size()
        size = self.bind(storage, buffer)
        if tensor.is_cuda:
            self.allocate(buffer, size, stream)
        return buffer

    def bind(self, storage: Any, buffer: Buffer) -> int:
        """Keep the buffer alive at least as long as the storage, and return the storage's size."""
        # The callback is native code, since Dynamo would try to compile a Python function.
        holder = self._holders[id(storage)] = _Holder(storage, self._dead.append)
        holder.buffer, holder.key, holder.size = buffer, id(storage), number_for(storage.nbytes())
        buffer.holders, buffer.size = buffer.holders + 1, holder.size
        return holder.size

    def resize(self, storage: Any, stream: Hashable) -> None:
        holder = self._holders[id(storage)]
        if holder.size != (size := number_for(storage.nbytes())):
            holder.size, old = size, holder.buffer.allocation
            holder.buffer.allocation = None
            if storage.device.type != "cpu":
                self.allocate(holder.buffer, size, stream)
            self._end(old)

    def allocate(self, buffer: Buffer, size: int, stream: Hashable) -> None:
        if not size:
            return
        if self.allocator is None:
            gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
            self.allocator = Allocator(gpu.total_memory - DRIVER_BYTES)
        block = self.allocator.allocate(size, stream)
        buffer.allocation = Allocation(buffer, size, stream, block, block.size, self.is_in_backward)
        self.live.add(buffer.allocation)
        self._book(buffer.allocation, is_free=False)

    def release(self, buffer: Buffer) -> None:
        self._end(buffer.allocation)
        buffer.allocation, buffer.released_at = None, self.launches

    def take_dead(self) -> list[Buffer]:
        """The buffer of each storage that has died. The caller must `let_go` of each."""
        dead = [self._dead.popleft() for _ in range(len(self._dead))]
        for holder in dead:
            if self._holders.get(holder.key) is holder:
                del self._holders[holder.key]
        return [holder.buffer for holder in dead]

    def let_go(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            buffer.holders -= 1
            if not buffer.holders:
                self.release(buffer)

    def settle(self) -> None:
        if self._dead:
            self.let_go(self.take_dead())

    def _end(self, allocation: Allocation | None) -> None:
        if allocation and self.allocator:
            self.allocator.free(allocation.block)
            self.live.remove(allocation)
            allocation.is_freed_in_backward = self.is_in_backward
            self._book(allocation, is_free=True)

    def _book(self, allocation: Allocation, is_free: bool) -> None:
        assert self.allocator is not None
        if allocation.buffer.kind != WORKSPACES:
            self.tensor_bytes += -allocation.size if is_free else allocation.size
        allocated, reserved = self.allocator.allocated, self.allocator.reserved
        self.peak_allocated = max(self.peak_allocated, allocated)
        self.peak_reserved = max(self.peak_reserved, reserved)
        state = allocated, reserved, self.tensor_bytes, self.allocator.is_overdrawn
        self.on_movement(Movement(allocation, is_free, *state, self.within_graph))
