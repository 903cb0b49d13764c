"""Several nests as one dataflow over shared axes, in which no result passes through memory."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import sympy
import torch
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from ..compat.protocols import Snode
from ..compat.releases import size_estimate
from ..rounding import is_stored_between
from . import ir
from .axes import Axes
from .dtypes import TRIGONOMETRY, Unsupported
from .ir import Access, Indexed, Load, Lookup, OnlineSum, Reduce, Store, Value, Values
from .multiples import Multiples
from .trace import Nest

WORKSPACE = "<partial results>"
"""The name under which a kernel reads or writes the partial results of column sums."""
SPLIT = ir.symbol("workspace_row")  # Inductor takes a name that begins with "s" for a size.
"""The row of that workspace that a program writes."""
THIN_ROW = 8

_supposed: ContextVar[Mapping[sympy.Symbol, int] | None] = ContextVar("supposed", default=None)

Coordinates = Mapping[sympy.Symbol, sympy.Expr]


def dtype_of(buffer: str) -> torch.dtype:
    return torch.float32 if buffer == WORKSPACE else V.graph.get_dtype(buffer)


def estimate(size: sympy.Expr) -> int:
    size = sympy.sympify(size)
    if size.is_Integer:
        return int(size)
    if supposed := _supposed.get():
        # A server pads its tokens, so that each rank's shard has a row.
        size = size.replace(FloorDiv, lambda whole, parts: sympy.Max(FloorDiv(whole, parts), 1))
        size = size.xreplace({symbol: sympy.Integer(x) for symbol, x in supposed.items()})
        return max(1, size_estimate(V.graph.sizevars, size))  # A count of whole tiles may reach 0.
    return size_estimate(V.graph.sizevars, size)


@contextmanager
def supposing(sizes: Mapping[sympy.Symbol, int]) -> Iterator[None]:
    """Within the block, `estimate` uses these values for the given dynamic sizes."""
    token = _supposed.set(sizes)
    try:
        yield
    finally:
        _supposed.reset(token)


class Space:
    """Where each nest's loops lie among the axes."""

    def __init__(self, nests: Sequence[Nest]) -> None:
        self.axes = axes = Axes(Multiples(x for nest in nests for x in nest.sizes.values()))
        fresh = {
            nest: {loop: axes.new(size, frozenset([nest])) for loop, size in nest.sizes.items()}
            for nest in nests
        }
        writes = {nest.store.buffer: nest.store.index.xreplace(fresh[nest]) for nest in nests}
        reads: dict[str, dict[sympy.Expr, None]] = defaultdict(dict)
        for nest in nests:
            for load in nest.loads:
                reads[load.buffer][load.index.xreplace(fresh[nest])] = None
        for index in itertools.chain(*reads.values()):
            axes.straighten(index)
        # A producer's axes must match its consumers'. Matching two readers' only saves a load.
        for name in filter(writes.__contains__, reads):
            for index in reads[name]:
                axes.align(writes[name], index)
        for name in sorted(reads, key=lambda name: -max(len(x.free_symbols) for x in reads[name])):
            for pair in itertools.combinations(reads[name], 2):
                axes.align(*pair)
        # A sum that loads nothing along its loop, as of a one-hot row, can run along any other.
        for nest in nests:
            loaded = frozenset().union(*(load.axes for load in nest.loads))
            for loop in sorted(nest.reduced - loaded, key=str):
                axes.join_with_any(fresh[nest][loop])
        self.places = {
            nest: {loop: axes.resolve(axis) for loop, axis in fresh[nest].items()} for nest in nests
        }

    def axes_of(self, nest: Nest, loops: Collection[sympy.Symbol]) -> frozenset[sympy.Symbol]:
        return frozenset(x for loop in loops for x in self.axes.among(self.places[nest][loop]))


class BlockProgram:
    """Several nests as one dataflow. `stored` names the buffers that are read outside it.

    `column_sums` are nests that reduce across programs. Each stores a partial result in
    WORKSPACE, at the index given for it.
    """

    def __init__(
        self,
        nests: Sequence[Nest],
        stored: Collection[str],
        space: Space,
        column_sums: Mapping[Nest, sympy.Expr] | None = None,
    ) -> None:
        self.nests, self.axes, self._space = nests, space.axes, space
        self._column_sums = column_sums = column_sums or {}
        self._values = Values(space.axes.sizes)
        self._writers: dict[str, tuple[Nest, Store]] = {}
        self._produced = {nest.store.buffer for nest in nests}
        self.stores: dict[Store, frozenset[sympy.Symbol]] = {}
        """Each store, with the axes of its nest."""
        self.from_memory: dict[Value, torch.dtype] = {}
        """The values that stock would pass from node to node through memory of this dtype."""
        for nest in nests:
            store = self._evaluate(nest, space.places[nest], None)
            if nest in column_sums:
                index = self.axes.resolve(column_sums[nest].xreplace(space.places[nest]))
                store = self._values.add(
                    Store(index, (), WORKSPACE, dtype_of(WORKSPACE), store.value)
                )
            else:
                self._writers[store.buffer] = nest, store
            if nest in column_sums or store.buffer in stored:
                self.stores[store] = space.axes_of(nest, nest.kept)
        self.values = self._in_order()
        if not self.stores:
            raise Unsupported("nothing is stored")
        self.loads = [value for value in self.values if isinstance(value, Load)]
        self.mutations = [self._writers[x.store.buffer][1] for x in nests if self._mutates(x)]

    @property
    def nodes(self) -> list[Snode]:
        """The scheduler's nodes that it computes."""
        return [node for nest in self.nests for node in nest.nodes]

    @cached_property
    def dots(self) -> list[ir.Dot]:
        return [value for value in self.values if isinstance(value, ir.Dot)]

    @cached_property
    def parallel(self) -> frozenset[sympy.Symbol]:
        """The axes along which every nest's work can be shared out among programs."""
        return frozenset.intersection(
            *(
                self._space.axes_of(nest, nest.sizes if nest in self._column_sums else nest.kept)
                for nest in self.nests
            )
        )

    @cached_property
    def grid_strided(self) -> frozenset[sympy.Symbol]:
        """The axes that the column sums reduce."""
        found = {self._space.axes_of(nest, nest.reduced) for nest in self._column_sums}
        if len(found) > 1 or not all(axes <= self.parallel for axes in found):
            raise Unsupported("column sums along other axes than the rows")
        return found.pop() if found else frozenset()

    @cached_property
    def shapes(self) -> set[frozenset[sympy.Symbol]]:
        """The sets of axes that the kernel's values span."""
        return {*(value.axes | value.reduced for value in self.values), *self.stores.values()}

    @cached_property
    def large_accesses(self) -> list[Access]:
        """The loads and stores that make up nearly all of the traffic, largest first."""
        accesses: list[Access] = [*self.loads, *self.stores]
        elements = {access: self.elements(access.axes) for access in accesses}
        if (most := max(elements.values())) <= 0:
            raise Unsupported("no elements, as far as their number can be estimated")
        return sorted((x for x in elements if elements[x] * 4 > most), key=lambda x: -elements[x])

    @cached_property
    def is_cheap(self) -> bool:
        """Whether it does no expensive op for each element of a row."""
        return not any(
            ir.is_expensive(value) and value.axes - self.parallel for value in self.values
        )

    @cached_property
    def repeating_axis(self) -> sympy.Symbol | None:
        """A short axis along which its sines and cosines repeat, as a rotation's do over heads."""
        waves = (x for x in self.values if isinstance(x, ir.Apply) and x.op in TRIGONOMETRY)
        varying = frozenset().union(*(value.axes for value in waves))
        strides = self.axes.strides(self.large_accesses[0].index)
        if not any(strides.get(axis) == 1 for axis in varying):
            return None
        sizes = {x: self.axes.sizes[x] for x in strides if x in self.parallel - varying}
        # The whole axis must fit in a block.
        most = min(64, 8192 // self.elements(varying - self.parallel))
        short = [x for x, size in sizes.items() if size.is_Integer and 4 <= size <= most]
        # An axis that is summed must not be all that is left for the programs to share.
        short = [axis for axis in short if self.grid_strided != {axis}]
        return max(short, key=sizes.__getitem__, default=None)

    @cached_property
    def shares_functions(self) -> bool:
        """Whether a slow function has fewer axes than the data, as a column's scale does."""
        widest = self.large_accesses[0].axes
        return any(ir.is_slow(x) and x.axes and x.axes < widest for x in self.values)

    @cached_property
    def transposes(self) -> bool:
        strides = (self.axes.strides(access.index) for access in self.large_accesses)
        return len({axis for each in strides for axis in each if each[axis] == 1}) > 1

    @cached_property
    def interleaves(self) -> bool:
        """Whether it transposes into rows too short for a tile, such as a pixel's colours."""
        store, *others = self.stores
        strides = self.axes.strides(store.index)
        row = [self.axes.sizes[axis] for axis in strides if strides[axis] == 1]
        if others or self.kind != "pointwise" or not self.transposes:
            return False
        # Each load must advance from one such row to the next, or a warp would gather from afar.
        loaded = (self.axes.strides(access.index) for access in self.large_accesses)
        steps = {strides.get(axis) for each in loaded for axis in each if each[axis] == 1}
        return any(size.is_Integer and size < THIN_ROW and steps == {1, size} for size in row)

    @cached_property
    def reduces_rows(self) -> bool:
        """Whether it has a reduction that finishes within a program."""
        return any(x.reduced and not x.reduced <= self.grid_strided for x in self.values)

    @property
    def kind(self) -> str:
        """The kind of kernel, as a Plan names it."""
        if self.dots:
            return "template"
        if self.grid_strided:
            return "mix_order" if self.reduces_rows else "reduction"
        return "reduction" if any(value.reduced for value in self.values) else "pointwise"

    @cached_property
    def is_aligned(self) -> bool:
        """Whether rows begin at multiples of 16 bytes, so that they can be moved in vectors."""
        return all(
            stride == 1 or estimate(stride) * access.stored_as.itemsize % 16 == 0
            for access in self.large_accesses
            for axis, stride in self.axes.strides(access.index).items()
            if axis in self.parallel
        )

    @cached_property
    def element_words(self) -> int:
        """The registers that an element of a row takes, which is 2 if it is computed in float64."""
        wide = (value for value in self.values if value.dtype == torch.float64)
        return 2 if any(value.axes - self.parallel for value in wide) else 1

    def elements(self, axes: Collection[sympy.Symbol]) -> int:
        return estimate(sympy.prod(self.axes.sizes[axis] for axis in axes))

    def passes(self, along: Collection[sympy.Symbol]) -> list[list[Value]]:
        """The reductions and stores of each pass that a loop along these axes would take."""
        depth: dict[Value, int] = {}
        passes: dict[int, list[Value]] = defaultdict(list)
        for value in self.values:
            waits_for = [value.operand, value.scale] if type(value) is OnlineSum else value.inputs
            depth[value] = max((depth[x] for x in waits_for), default=0)
            if not value.reduced.isdisjoint(along):
                passes[depth[value]].append(value)
                depth[value] += 1
        # A store may overwrite an input, so none comes before the last pass.
        if stores := [store for store, axes in self.stores.items() if not axes.isdisjoint(along)]:
            passes[max([*passes, *(depth[store] for store in stores)])].extend(stores)
        return [passes[number] for number in sorted(passes)]

    def loading_passes(self, along: Collection[sympy.Symbol]) -> list[list[Value]]:
        """For each pass that reads the row, what it computes for each element."""
        return [x for x in self.computed_in_passes(along) if any(type(y) is Load for y in x)]

    def computed_in_passes(self, along: Collection[sympy.Symbol]) -> Iterator[list[Value]]:
        done: set[Value] = set()
        for roots in self.passes(along):
            needed = ir.needed_for(roots, self.values, done.__contains__)
            done.update(roots)
            yield [x for x in needed if x in roots or not x.axes.isdisjoint(along)]

    def rewritten(self, rewrite: Callable[[Value, Values], Value | None]) -> "BlockProgram":
        """A copy with each value replaced by `rewrite`'s result, or kept where that is None."""
        new = copy.copy(self)
        for name in [
            x for x in vars(new) if type(getattr(BlockProgram, x, None)) is cached_property
        ]:
            delattr(new, name)
        new._values = values = Values(self.axes.sizes)
        made: dict[Value, Any] = {}
        for value in self.values:
            moved = values.add(value.with_inputs(made))
            made[value] = rewrite(moved, values) or moved
            if (dtype := self.from_memory.get(value)) and not ir.is_settled(made[value], dtype):
                made[value] = values.add(ir.Round(made[value], dtype))
        new.stores = {made[store]: axes for store, axes in self.stores.items()}
        new.mutations = [made.get(store, store) for store in self.mutations]
        new.from_memory = {made[x]: dtype for x, dtype in self.from_memory.items() if x in made}
        new.values = new._in_order()
        new.loads = [value for value in new.values if isinstance(value, Load)]
        return new

    def reads_only_where_it_writes(self, buffer: str, store: Store) -> bool:
        loads = [load for load in self.loads if load.buffer == buffer]
        return all(not store.lookups and load.index == store.index for load in loads)

    def _in_order(self) -> list[Value]:
        """Put column sums and plain stores first, to free registers before rows are reduced."""
        order = ir.needed_for(self.stores, self._values.all())
        waits: set[Value] = set()
        for value in order:
            if value.reduced or not waits.isdisjoint(value.inputs):
                waits.add(value)
        sums = (store.value for store in self.stores if store.buffer == WORKSPACE)
        first = [*sums, *(store for store in self.stores if store not in waits)]
        return list(dict.fromkeys([*ir.needed_for(first, order), *order]))

    def may_overwrite(self, buffer: str) -> bool:
        targets = (_storage_of(store.buffer) for store in self.mutations)
        return any(x == _storage_of(buffer) or _has_aliases(buffer, x) for x in targets)

    def _mutates(self, nest: Nest) -> bool:
        """Whether `nest` overwrites a buffer.

        Raises Unsupported unless all reads can come first.
        """
        if not nest.mutated:
            return False
        if nest in self._column_sums:
            raise Unsupported("a column sum into an existing buffer")
        name = nest.store.buffer
        store, target = self._writers[name][1], _storage_of(name)
        for other in self.nests:
            if other is not nest and _storage_of(other.store.buffer) == target:
                raise Unsupported("two writes to one buffer")
            reads = (dep.name for node in other.nodes for dep in node.read_writes.reads)
            if other is not nest and name in reads:
                raise Unsupported("a read of a buffer after it is overwritten")
        for buffer in {load.buffer for load in self.loads} - {WORKSPACE}:
            if _storage_of(buffer) == target and not self.reads_only_where_it_writes(buffer, store):
                raise Unsupported("a buffer that is overwritten is read elsewhere")
            if _has_aliases(buffer, target):
                raise Unsupported("a write to a buffer that may have another name")
        return True

    def _evaluate(self, nest: Nest, at: Coordinates, guard: Value | None) -> Store:
        """The nest's store at these coordinates. Nothing is loaded where `guard` is false."""
        made: dict[Value, Any] = {}
        for value in nest.values:
            changes: dict[str, Any] = {}
            if isinstance(value, Indexed):
                changes["index"] = self.axes.resolve(value.index.xreplace(at))
            if isinstance(value, Load | Lookup):
                changes["guard"] = self._values.both(guard, value.guard and made[value.guard])
            if isinstance(value, Reduce):
                reduced = self._space.axes_of(nest, value.reduced)
                changes["along"] = tuple(axis for axis in self.axes.sizes if axis in reduced)
            moved = value.with_inputs(made, **changes)
            if isinstance(moved, Load) and moved.buffer in self._produced:
                made[value] = self._passed_on(moved, nest)
            else:
                made[value] = self._values.add(moved)
        store: Store = made[nest.store]
        return store

    def _passed_on(self, load: Load, reader: Nest) -> Value:
        """What a load would find in a buffer that this kernel writes."""
        name = load.buffer
        if name not in self._writers or load.lookups or self._writers[name][0].mutated:
            raise Unsupported(f"{name} must be complete before it is read")
        nest, store = self._writers[name]
        if load.index != store.index:
            # A matmul can be evaluated at any column. A gate that shares its weight needs that.
            if any(x.reduced and not isinstance(x, ir.Dot) for x in nest.values):
                raise Unsupported(f"the reduction {name} is read at another place than its own")
            at = {**self._space.places[nest], **_coordinates_of(nest, load.index)}
            store = self._evaluate(nest, at, load.guard)
        value = store.value
        if is_stored_between(nest.nodes[-1], reader.nodes[0]):
            if not ir.is_settled(value, load.stored_as):
                value = self._values.add(ir.Round(value, load.stored_as))
            self.from_memory[value] = load.stored_as
        return value


def _storage_of(name: str) -> str:
    """The buffer that `name` overwrites, or else `name` itself."""
    return str(V.graph.scheduler.mutation_real_name.get(name, name))


def _has_aliases(*names: str) -> bool:
    buffers = V.graph.scheduler.name_to_buf
    return any(buffers[name].get_aliases() for name in names if name in buffers)


def _coordinates_of(nest: Nest, index: sympy.Expr) -> Coordinates:
    """The values of the nest's loops at which it writes to `index`."""
    written = sympy.expand(nest.store.index)
    strides = {loop: written.coeff(loop) for loop in nest.kept}
    coordinates: dict[sympy.Symbol, sympy.Expr] = {}
    step = sympy.S.One
    for loop in sorted(strides, key=lambda loop: estimate(strides[loop])):
        if sympy.expand(strides[loop] - step) != 0:
            raise Unsupported("a buffer with gaps is read at another place than its own")
        is_slowest = len(coordinates) == len(strides) - 1
        size = nest.sizes[loop]
        coordinates[loop] = (
            FloorDiv(index, step) if is_slowest else ModularIndexing(index, step, size)
        )
        step *= size
    if sympy.expand(written - sum(stride * loop for loop, stride in strides.items())) != 0:
        raise Unsupported("a buffer with an offset is read at another place than its own")
    return coordinates
