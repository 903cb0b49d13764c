"""Writing a tiled program as Triton. Inductor's own handler spells the elementwise ops."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.utils import IndentedBuffer, triton_type
from torch._inductor.virtualized import V

from ..failures import is_strict
from ..rounding import settled
from . import ir, totals
from .candidates import STAGES, STEP
from .dims import Dim, Role
from .ir import Value, lookup_symbol, needed_for, symbol
from .layouts import broadcast_loads, common_vector
from .peeling import Peeling
from .program import SPLIT, WORKSPACE
from .tiling import Tiling

_ALIGNED, _PLACE = symbol("aligned"), symbol("interior_place")


class Source:
    """Fills the body of `kernel`, which must be the current one."""

    def __init__(
        self,
        kernel: TritonKernel,
        tiling: Tiling,
        workspace_pointer: str | None,
        others: Sequence[Tiling] = (),
    ) -> None:
        """If there are `others`, the autotuner supplies the constants of the loop."""
        self._kernel, self._tiling, self._workspace_pointer = kernel, tiling, workspace_pointer
        self._program = tiling.program
        self._names: dict[Value, Any] = {}
        self._broadcast = broadcast_loads(tiling)
        self._masks: dict[Dim, str] = {}
        self._places, self._largest_step = tiling.places, 0
        self._blocks: dict[Dim, Any] = {dim: dim.block for dim in tiling.dims}
        self._stages: Any = tiling.stages
        if others and tiling.loop:
            self._blocks[tiling.loop], self._stages = symbol(STEP), STAGES
            self._largest_step = max(x.loop.block for x in (tiling, *others) if x.loop)
        self._totals: dict[ir.Reduce, Any] = {}
        """The variable of each reduction in the current loop."""
        self._folded: set[Value] = set()
        """The totals that are reduced in each step. The others keep a value for each lane."""
        self._at_ends = self._is_last_pass = False
        indices = [x.index for x in self._program.values if isinstance(x, ir.Indexed)]
        self._runs = {
            dim: dict.fromkeys(run for index in indices for run in self._runs_in(index, dim))
            for dim in tiling.dims
        }

    def write(self, lines: IndentedBuffer, number: str) -> None:
        """Write the body to `lines`. `number` is the Triton expression for the program's id."""
        program, tiling, loop = self._program, self._tiling, self._tiling.loop
        with self._kernel.swap_buffers(lines):
            self._place_program(number)
            if loop:
                if tiling.peeling:
                    self._find_interior(tiling.peeling, loop)
                passes = program.passes(loop.axes)
                for at, roots in enumerate(passes):
                    self._is_last_pass = roots is passes[-1]
                    # Every second pass turns back, to begin with what is likely still in L2.
                    self._loop(loop, roots, is_backwards=tiling.is_long_row and at % 2 == 1)
            self._compute(needed_for(program.stores, program.values, self._names.__contains__))

    def _line(self, text: str) -> None:
        self._kernel.compute.writeline(text)

    def _text(self, expression: sympy.Expr) -> str:
        return str(self._kernel.kexpr(self._kernel.rename_indexing(sympy.sympify(expression))))

    def _shape(self, axes: Collection[sympy.Symbol]) -> list[int]:
        blocks = {self._places[dim]: self._blocks[dim] for dim in self._tiling.dims_of(axes)}
        return [blocks.get(place, 1) for place in range(max(self._places.values()) + 1)]

    def _assign(self, text: str, dtype: torch.dtype, axes: Collection[sympy.Symbol]) -> Any:
        return self._kernel.new_variable(text, dtype, self._shape(axes))

    def _place_program(self, number: str) -> None:
        """Decode `program_id` into block offsets, the most contiguous dimension fastest."""
        tiling = self._tiling
        self._line(f"program = {number}")
        grid = [dim for dim in tiling.dims if dim.role is Role.GRID]
        for dim in reversed(grid):
            if dim is grid[0] and not self._program.grid_strided:
                self._enter(dim, f"program * {dim.block}")
            else:
                self._enter(dim, f"program % ({self._text(dim.blocks)}) * {dim.block}")
                self._line(f"program = program // ({self._text(dim.blocks)})")
        if self._program.grid_strided:
            self._line(f"{SPLIT} = program")
        for dim in tiling.dims:
            if dim.role is Role.PERSISTENT:
                self._enter(dim, "0")

    def _enter(self, dim: Dim, start: str) -> None:
        """Define the axes of `dim` for the block that begins at `start`."""
        name, places = f"d{self._tiling.dims.index(dim)}", range(len(self._shape(())))
        spread = ", ".join(":" if place == self._places[dim] else "None" for place in places)
        lanes = f"tl.arange(0, {self._blocks[dim]})"
        if dim is self._tiling.dims[-1] and (vector := common_vector(self._tiling)):
            lanes = f"tl.max_contiguous(tl.multiple_of({lanes}, {vector}), {vector})"
        self._line(f"{name} = {start} + {lanes}[{spread}].to({self._kernel.index_dtype})")
        block = self._blocks[dim] if isinstance(self._blocks[dim], int) else self._largest_step
        if V.graph.sizevars.statically_known_multiple_of(dim.size, block):
            self._masks.pop(dim, None)
        else:
            self._masks[dim] = f"{name}_mask"
            self._line(f"{name}_mask = {name} < {self._text(dim.size)}")
        for run in (*self._runs[dim], *((axis,) for axis in dim.axes)):
            self._define(run, dim, name)

    def _define(self, run: tuple[sympy.Symbol, ...], dim: Dim, position: str) -> None:
        """Define the index along a run of axes with a single division.

        After several divisions, Triton no longer sees which lanes share the result.
        """
        sizes = self._program.axes.sizes
        faster = dim.axes[dim.axes.index(run[-1]) + 1 :]
        if faster:
            position = f"{position} // ({self._text(sympy.prod(sizes[x] for x in faster))})"
        if run[0] != dim.axes[0]:
            position = f"{position} % ({self._text(sympy.prod(sizes[x] for x in run))})"
        self._line(f"{_joined(run)} = {position}")

    def _runs_in(self, index: sympy.Expr, dim: Dim) -> list[tuple[sympy.Symbol, ...]]:
        """The runs of axes that `index` steps through as one.

        If they were taken apart, Triton could not see that their elements are adjacent.
        """
        axes = self._program.axes
        strides = axes.strides(index)
        rest = index - sum(stride * axis for axis, stride in strides.items())
        is_linear = sympy.expand(rest).free_symbols.isdisjoint(dim.axes)
        runs = dim.runs(strides, axes.sizes) if is_linear and len(dim.axes) > 1 else ()
        return [run for run in runs if len(run) > 1 and run[-1] in strides]

    def _loop(self, loop: Dim, roots: list[Value], is_backwards: bool) -> None:
        program, tiling = self._program, self._tiling
        needed = needed_for(roots, program.values, self._names.__contains__)
        inside = [
            x for x in needed if x in roots or not x.axes.isdisjoint(loop.axes) or not tiling.hoists
        ]
        self._compute([x for x in needed if x not in inside])
        online = [x for x in roots if isinstance(x, ir.OnlineSum)]
        self._folded = {*online, *(x.largest for x in online)}
        self._totals = {x: self._new_total(x) for x in roots if isinstance(x, ir.Reduce)}
        first, step, start = "0", self._blocks[loop], "start"
        if loop.role is Role.GRID_STRIDED:
            # With a shorter autotuned step, a program that had only one step may get more.
            splits = tiling.splits if self._largest_step else tiling.max_splits
            first, step = f"{SPLIT} * {step}", f"{step} * ({self._text(splits)})"
        elif is_backwards:
            start = f"({self._text(loop.size - 1)}) // {step} * {step} - start"
        ahead = f", num_stages={self._stages}" if self._stages != 1 else ""
        with self._step(f"{first}, {self._text(loop.size)}, {step}{ahead}"):
            self._enter(loop, start)
            if tiling.peeling:
                self._keep_to_interior(loop)
            self._compute(inside)
        self._finish_totals()
        if tiling.peeling:
            self._both_ends(loop, inside, tiling.peeling.line)
        self._names |= dict.fromkeys(roots)
        self._names.update(self._totals.items())
        self._totals = {}

    def _finish_totals(self) -> None:
        for value, total in self._totals.items():
            text = total if value in self._folded else self._reduced(value, total)
            self._totals[value] = self._assign(text, value.dtype, value.axes)

    @contextmanager
    def _step(self, bounds: str) -> Iterator[None]:
        """Emit a loop around the block's lines. Values defined inside are forgotten after it."""
        self._line(f"for start in tl.range({bounds}):")
        body, outer = IndentedBuffer(), dict(self._names)
        with self._kernel.swap_buffers(body):
            yield
        with self._kernel.compute.indent():
            self._kernel.compute.splice(body)
        self._names = outer

    def _find_interior(self, peeling: Peeling, loop: Dim) -> None:
        """Define the row's aligned interior. The multiplications show Triton that it is aligned."""
        start, line = self._text(peeling.row_start), peeling.line
        self._line(f"{_ALIGNED} = ({start} + {line - 1}) // {line} * {line}")
        self._line(f"head = {_ALIGNED} - ({start})")
        self._line(f"interior = ({loop.size} - head) // {line} * {line}")

    def _keep_to_interior(self, loop: Dim) -> None:
        self._masks[loop] = "interior_mask"
        self._line(f"{_PLACE} = {_joined(loop.axes)}")
        self._line(f"interior_mask = {_PLACE} < interior")
        self._line(f"{_joined(loop.axes)} = head + {_PLACE}")

    def _both_ends(self, loop: Dim, inside: list[Value], line: int) -> None:
        axis, block = _joined(loop.axes), self._blocks[loop]
        self._blocks[loop], self._folded, self._at_ends = 2 * line, set(self._totals), True
        with self._step("0, 1"):
            self._enter(loop, "0")
            self._line(f"{axis} = tl.where({axis} < head, {axis}, {axis} + interior)")
            self._masks[loop] = "ends_mask"
            self._line(f"ends_mask = {axis} < {loop.size}")
            self._compute(inside)
        self._blocks[loop], self._at_ends = block, False

    def _new_total(self, value: ir.Reduce) -> str:
        name, shape = f"total{self._program.values.index(value)}", self._total_shape(value)
        self._line(
            f"{name} = tl.full({shape}, {totals.identity(value)}, {triton_type(value.dtype)})"
        )
        return name

    def _total_shape(self, value: ir.Reduce) -> list[int]:
        return self._shape(value.axes if value in self._folded else value.axes | value.reduced)

    def _add_to_total(self, value: ir.Reduce) -> None:
        total = so_far = self._totals[value]
        term = self._term(value)
        if value in self._folded:
            term = self._reduced(value, term)
            self._line(f"{total}_before = {total}")
        if isinstance(value, ir.OnlineSum):
            largest = self._totals[value.largest]
            so_far = totals.rescaled(total, f"{largest}_before", largest, self._names[value.scale])
        self._line(f"{total} = {totals.combined(value.kind, so_far, term)}")

    def _compute(self, values: list[Value]) -> None:
        """Loads come first, so that all of them are in flight at once and precede every store."""
        loads = (x for x in values if isinstance(x, ir.Load))
        early = needed_for(loads, values, self._names.__contains__)
        for value in (*early, *(x for x in values if x not in early)):
            if isinstance(value, ir.Reduce) and value in self._totals:
                self._add_to_total(value)
                continue
            self._names[value] = name = self._write(value)
            if is_strict() and not isinstance(value, ir.Store | ir.Lookup | ir.Constant):
                self._line(f"tl.static_assert({name}.dtype == {triton_type(value.dtype)})")

    def _write(self, value: Value) -> Any:
        operands = [self._names[x] for x in value.inputs]
        match value:
            case ir.Apply(op="maximum" | "minimum") if value.dtype == torch.float32:
                text = totals.combined(value.op[:3], *operands)
                return self._assign(text, value.dtype, value.axes)
            case ir.Apply():
                return getattr(V.ops, value.op)(*operands)
            case ir.Constant():
                return V.ops.constant(value.number, value.of)
            case ir.Cast():
                options = {"src_dtype": value.source, "use_compute_types": not value.rounds}
                return V.ops.to_dtype(*operands, value.to, **options)
            case ir.Round():
                return settled(V.ops, operands[0], value.stored_as)
            case ir.Bitcast():
                return V.ops.to_dtype_bitcast(*operands, value.to, value.source)
            case ir.Where():
                return self._assign(
                    "tl.where({}, {}, {})".format(*operands), value.dtype, value.axes
                )
            case ir.Reduce():
                return self._assign(
                    self._reduced(value, self._term(value)), value.dtype, value.axes
                )
            case ir.Position():
                text = f"{self._index(value, value.axes)}.to({triton_type(value.dtype)})"
                return self._assign(text, value.dtype, value.axes)
            case ir.Lookup():
                return self._lookup(value)
            case ir.Load():
                return self._load(value)
            case ir.Store():
                return self._store(value)
        raise NotImplementedError(type(value).__name__)

    def _mask(self, axes: Collection[sympy.Symbol], guard: Value | None = None) -> str | None:
        masks = [self._masks[dim] for dim in self._tiling.dims_of(axes) if dim in self._masks]
        if guard is not None:
            masks.append(str(self._names[guard]))
        return " & ".join(masks) or None

    def _index(self, access: ir.Indexed, axes: Collection[sympy.Symbol]) -> str:
        """The access's index, as a block that spans `axes`."""
        names = {
            lookup_symbol(i): symbol(str(self._names[x])) for i, x in enumerate(access.lookups)
        }
        for run in (run for dim in self._tiling.dims for run in self._runs_in(access.index, dim)):
            names |= {**dict.fromkeys(run, sympy.S.Zero), run[-1]: _joined(run)}
        index, peeling = access.index.xreplace(names), self._tiling.peeling
        if peeling and access in peeling.accesses and not self._at_ends:
            place = self._tiling.dims[-1].position(self._program.axes.sizes)
            beyond = access.index - peeling.row_start - place
            index = _ALIGNED + _PLACE + sympy.expand(beyond)
        text = self._text(index)
        spanned = self._program.axes.among(access.index)
        if spanned and self._shape(spanned) == self._shape(axes):
            return f"({text})"
        return f"({text} + tl.zeros({self._shape(axes)}, {self._kernel.index_dtype}))"

    def _load(self, load: ir.Load) -> Any:
        axes = self._broadcast.get(load, load.axes)
        text = self._load_text(load, axes)
        if load.stored_as != load.dtype or load.dtype == torch.bool:
            text += f".to({triton_type(load.dtype)})"
        return self._assign(text, load.dtype, axes)

    def _load_text(self, load: ir.Load, axes: Collection[sympy.Symbol]) -> str:
        name = load.buffer
        pointer = self._workspace_pointer if name == WORKSPACE else self._kernel.args.input(name)
        options = f", {mask}, other=0.0" if (mask := self._mask(load.axes, load.guard)) else ""
        if eviction := self._eviction(load):
            options += f", eviction_policy='evict_{eviction}'"
        return f"tl.load({pointer} + {self._index(load, axes)}{options})"

    def _eviction(self, load: ir.Load) -> str | None:
        if not self._program.parallel <= load.axes:
            return "last"  # Other programs read it too.
        if self._tiling.is_long_row:
            return "first" if self._is_last_pass else "last"
        return "first" if self._tiling.evicts_first else None

    def _store(self, store: ir.Store) -> None:
        name, axes = store.buffer, self._program.stores[store]
        pointer = self._workspace_pointer if name == WORKSPACE else self._kernel.args.output(name)
        # A row's ends are fewer elements than there are threads, so several warps load each.
        overwrites_ends = self._at_ends and name in self._kernel.inplace_update_buffers
        if store in self._program.mutations or overwrites_ends:
            self._line("tl.debug_barrier()")  # Another warp may still have to load the old value.
        value, mask = self._names[store.value], self._store_mask(axes)
        self._line(f"tl.store({pointer} + {self._index(store, axes)}, {value}, {mask})")

    def _store_mask(self, axes: Collection[sympy.Symbol]) -> str | None:
        return self._mask(axes)

    def _lookup(self, value: ir.Lookup) -> Any:
        """Emit an index from data.

        A negative one may wrap, and one out of bounds stops the kernel.
        """
        index, end, axes = self._names[value.operand], self._text(value.size), value.operand.axes
        dtype = torch.int64 if self._kernel.index_dtype == "tl.int64" else value.dtype
        if value.operand.dtype != dtype:
            index = self._assign(f"{index}.to({triton_type(dtype)})", dtype, axes)
        if value.wraps:
            index = self._assign(f"tl.where({index} < 0, {index} + {end}, {index})", dtype, axes)
        if value.checks and torch._inductor.config.assert_indirect_indexing:
            valid = f"(0 <= {index}) & ({index} < {end})"
            if mask := self._mask(value.axes, value.guard):
                valid = f"({valid}) | ~({mask})"
            self._line(f'tl.device_assert({valid}, "index out of bounds: 0 <= {index} < {end}")')
        return index

    def _term(self, value: ir.Reduce) -> str:
        """A reduction's operand, with the identity in the padding."""
        term = f"{self._names[value.operand]}.to({triton_type(value.dtype)})"
        if isinstance(value, ir.OnlineSum):
            term = totals.exponential(term, self._totals[value.largest], self._names[value.scale])
        if mask := self._mask(value.reduced):
            term = f"tl.where({mask}, {term}, {totals.identity(value)})"
        return f"tl.broadcast_to({term}, {self._shape(value.axes | value.reduced)})"

    def _reduced(self, value: ir.Reduce, block: str) -> str:
        """Reduce one dimension at a time.

        Triton 3.6 miscompiles some reductions of a reshaped block.
        """
        for dim in reversed(self._tiling.dims_of(value.reduced)):
            position = self._places[dim]
            if value.kind == "sum":
                block = f"tl.sum({block}, {position}, keep_dims=True)"
            else:
                helper = self._kernel.helper_functions.add(totals.combine_function(value.kind))
                block = f"tl.reduce({block}, {position}, {helper}, keep_dims=True)"
        return block


def _joined(run: tuple[sympy.Symbol, ...]) -> sympy.Symbol:
    return symbol(f"{run[0]}_to_{run[-1]}") if len(run) > 1 else run[0]
