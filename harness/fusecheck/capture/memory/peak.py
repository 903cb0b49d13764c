"""A step's memory, from the allocations and frees that it made."""

from collections import Counter
from collections.abc import Collection, Sequence

from ...plan.step import Held, Memory
from .allocator import Allocator, Block
from .ledger import COMMUNICATION, WORKSPACES, Allocation, Movement

_LINES, _STRETCHES_OF_A_CURVE = 40, 150


def memory_of(
    movements: Sequence[tuple[Movement, bool]],
    positions: Sequence[int],
    at_end: Collection[Allocation],
    capacity: int,
) -> Memory | None:
    """Work out a step's memory from its movements.

    Each movement comes with whether it counts, and `positions` has how many events precede it.
    `at_end` is what is alive after the last.
    """
    made = {x.allocation for x, _ in movements if not x.is_free}
    at_start = {*at_end, *(x.allocation for x, _ in movements)} - made
    # A steady step would find lasting buffers, such as the optimiser's state, there already.
    late = {allocation for allocation in made if allocation.buffer.is_lasting}
    blocks, tensors = sum(x.block_size for x in late), sum(map(_tensor_bytes, late))
    peak, peak_at = sum(x.block_size for x in at_start) + blocks, 0
    most_tensors = sum(map(_tensor_bytes, at_start)) + tensors
    reserved, fits, curve = peak, True, [[0, 0, peak]]
    for at, (movement, counts) in enumerate(movements, 1):
        if movement.allocation in late and not movement.is_free:
            blocks -= movement.allocation.block_size
            tensors -= _tensor_bytes(movement.allocation)
        if counts:
            position = max(0, positions[at - 1] - (movement.within_graph is not None))
            curve.append([position, movement.within_graph or 0, movement.allocated + blocks])
        if counts and not movement.is_free:
            if movement.allocated + blocks > peak:
                peak, peak_at = movement.allocated + blocks, at
            most_tensors = max(most_tensors, movement.tensors + tensors)
            reserved, fits = max(reserved, movement.reserved), fits and not movement.is_overdrawn
    if not peak:
        return None
    if late:
        again = _played_again([x for x, counts in movements if counts], at_start, late, capacity)
        reserved, fits = max(reserved, again[0], peak), fits and again[1]
    alive = at_start | late
    for movement, _ in movements[:peak_at]:
        (alive.discard if movement.is_free else alive.add)(movement.allocation)
    memory = Memory(peak, reserved, most_tensors, fits and peak <= capacity, capacity)
    _add_shares(memory, alive, made - late)
    memory.curve = _thinned(curve)
    return memory


def _thinned(curve: list[list[int]]) -> list[list[int]]:
    """Thin a curve out. Each stretch keeps its lowest and highest point, so the peak stays."""
    length, kept = len(curve) // _STRETCHES_OF_A_CURVE + 1, {0, len(curve) - 1}
    for start in range(0, len(curve), length):
        stretch = range(start, min(start + length, len(curve)))
        kept.update(extreme(stretch, key=lambda at: curve[at][2]) for extreme in (min, max))
    return [curve[at] for at in sorted(kept)]


def _tensor_bytes(allocation: Allocation) -> int:
    return 0 if allocation.buffer.kind == WORKSPACES else allocation.size


def _played_again(
    movements: Sequence[Movement], at_start: set[Allocation], late: set[Allocation], capacity: int
) -> tuple[int, bool]:
    """What the allocator would reserve if the step ran once more, and whether that fits."""
    allocator, reserved, fits = Allocator(capacity), 0, True
    for allocation in sorted(at_start, key=lambda x: x.buffer.number):
        allocator.allocate(allocation.size, allocation.stream)
    for skipped in (set(), late):
        blocks: dict[Allocation, Block] = {}
        for movement in (x for x in movements if x.allocation not in skipped):
            allocation = movement.allocation
            if not movement.is_free:
                blocks[allocation] = allocator.allocate(allocation.size, allocation.stream)
                reserved, fits = (
                    max(reserved, allocator.reserved),
                    fits and not allocator.is_overdrawn,
                )
            elif allocation in blocks:
                allocator.free(blocks.pop(allocation))
        for allocation, block in blocks.items():
            if allocation not in late:
                allocator.free(block)
    return reserved, fits


def _add_shares(memory: Memory, alive: set[Allocation], made_in_step: set[Allocation]) -> None:
    kinds, lines = Counter[str](), Counter[tuple[str, str | None]]()
    for allocation in sorted(alive, key=lambda x: x.buffer.number):
        kind = _kind_of(allocation, allocation in made_in_step)
        kinds[kind] += allocation.block_size
        lines[kind, allocation.buffer.source] += allocation.block_size
    memory.by_kind = dict(kinds.most_common())
    memory.by_line = [Held(kind, size, line) for (kind, line), size in lines.most_common(_LINES)]


def _kind_of(allocation: Allocation, is_made_in_step: bool) -> str:
    kind = allocation.buffer.kind
    if kind and kind != COMMUNICATION:
        return kind
    if allocation.is_made_in_backward and not allocation.is_freed_in_backward:
        return "gradients"
    if kind:
        return kind
    if not is_made_in_step:
        return "inputs and other lasting tensors"
    is_saved = allocation.is_freed_in_backward and not allocation.is_made_in_backward
    return "saved activations" if is_saved else "temporaries"
