"""Checking a tiled program before its code is written. A failure is an earlier stage's fault."""

from collections import Counter
from collections.abc import Iterator

from torch._inductor.virtualized import V

from .dims import Role
from .dtypes import Unsupported
from .ir import Access, Indexed, Load, OnlineSum, Reduce, Store, Value, is_settled, lookup_symbol
from .printer import text_of
from .program import SPLIT, WORKSPACE, dtype_of
from .tiling import Tiling

_TRITON_MAX_BLOCK = 2**20


class Invalid(Exception):
    pass


def verify(tiling: Tiling) -> None:
    problems = [*_of_values(tiling), *_of_memory(tiling), *_of_blocks(tiling)]
    if problems:
        raise Invalid(f"\n{text_of(tiling)}\n{'; '.join(problems)}")


def _of_values(tiling: Tiling) -> Iterator[str]:
    program, sizes = tiling.program, tiling.program.axes.sizes
    defined: set[Value] = set()
    for number, value in enumerate(program.values):
        if value.inputs != value.infer_inputs() or not defined.issuperset(value.inputs):
            yield f"%{number} uses a value that is not yet defined"
        defined.add(value)
        try:
            if value.dtype != value.infer_dtype():
                yield f"%{number} has another dtype than its op gives"
        except Unsupported as error:
            yield f"%{number} is {error}"
        if value.axes != value.infer_axes(sizes):
            yield f"%{number} has another shape than its operands give"
        if value in program.from_memory and not is_settled(value, program.from_memory[value]):
            yield f"%{number} is not rounded, although stock would pass it through memory"
        if isinstance(value, Indexed):
            known = {*sizes, SPLIT, *map(lookup_symbol, range(len(value.lookups)))}
            if value.index.free_symbols - known - V.graph.sizevars.shape_env.var_to_range.keys():
                yield f"the index of %{number} has an unknown variable"


def _of_memory(tiling: Tiling) -> Iterator[str]:
    program = tiling.program
    written = Counter(store.buffer for store in program.stores if store.buffer != WORKSPACE)
    yield from (f"{name} is stored twice" for name, times in written.items() if times > 1)
    for value in program.values:
        if isinstance(value, Access) and value.stored_as != dtype_of(value.buffer):
            yield f"{value.buffer} does not hold {value.stored_as}"
        if isinstance(value, Load) and value.buffer in written:
            yield f"{value.buffer} is loaded, which another program may be writing"
        if isinstance(value, Store) and not value.axes <= program.stores[value]:
            yield f"the value for {value.buffer} varies along an axis that it is not stored along"


def _of_blocks(tiling: Tiling) -> Iterator[str]:
    program = tiling.program
    placed = Counter(axis for dim in tiling.dims for axis in dim.axes)
    used = frozenset().union(*program.shapes)
    yield from (f"{axis} is in {placed[axis]} dimensions" for axis in used if placed[axis] != 1)
    if any(dim.block & (dim.block - 1) for dim in tiling.dims) or tiling.block > _TRITON_MAX_BLOCK:
        yield "Triton has no block of this size"
    partial_sums = {store.value for store in program.stores if store.buffer == WORKSPACE}
    for value in program.values:
        if isinstance(value, Reduce):
            allowed = {Role.PERSISTENT, Role.LOOPED, *[Role.GRID_STRIDED] * (value in partial_sums)}
            dims = tiling.dims_of(value.reduced)
            if isinstance(value, OnlineSum) and tiling.loop not in dims:
                yield "an online sum is outside the loop"
            if any(dim.role not in allowed or set(dim.axes) - value.reduced for dim in dims):
                yield "a reduction does not finish within one program"
    if not tiling.is_within_budget:
        yield "it needs more registers or shared memory than the device has"
