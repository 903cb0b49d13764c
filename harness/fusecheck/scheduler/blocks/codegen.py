"""Writing a tiled program as Triton. Inductor's own handler spells the elementwise ops."""

import math
from collections.abc import Collection
from typing import Any

import sympy
import torch
from torch._inductor.utils import IndentedBuffer, triton_type
from torch._inductor.virtualized import V

from ..failures import is_strict
from . import ir
from .dims import Dim, Role
from .ir import Value, lookup_symbol, needed_for, symbol
from .program import SPLIT, WORKSPACE
from .tiling import Tiling

_IDENTITY = {"sum": 0.0, "max": -math.inf, "min": math.inf}
# One instruction, where the helper of older releases takes three.
_EXTREMUM = "tl.{}imum({}, {}, tl.PropagateNan.ALL)"
_COMBINE = "@triton.jit\ndef {name}(a, b):\n    return {result}\n"


class Source:
    """Fills the body of `kernel`, which must be the current one."""

    def __init__(self, kernel: Any, tiling: Tiling, workspace_pointer: str | None) -> None:
        self._kernel, self._tiling, self._workspace_pointer = kernel, tiling, workspace_pointer
        self._program = tiling.program
        self._names: dict[Value, Any] = {}
        self._masks: dict[Dim, str] = {}
        indices = [x.index for x in self._program.values if isinstance(x, ir.Indexed)]
        self._runs = {
            dim: dict.fromkeys(run for index in indices for run in self._runs_in(index, dim))
            for dim in tiling.dims
        }

    def write(self) -> None:
        program, loop = self._program, self._tiling.loop
        with self._kernel.swap_buffers(self._kernel.body):
            self._place_program()
            if loop:
                for roots in program.passes(loop.axes):
                    self._loop(loop, roots)
            self._compute(needed_for(program.stores, program.values, self._names.__contains__))

    def _line(self, text: str) -> None:
        self._kernel.compute.writeline(text)

    def _text(self, expression: sympy.Expr) -> str:
        return str(self._kernel.kexpr(self._kernel.rename_indexing(expression)))

    def _shape(self, axes: Collection[sympy.Symbol]) -> list[int]:
        dims = self._tiling.dims_of(axes)
        return [dim.block if dim in dims else 1 for dim in self._tiling.dims]

    def _assign(self, text: str, dtype: torch.dtype, axes: Collection[sympy.Symbol]) -> Any:
        return self._kernel.new_variable(text, dtype, self._shape(axes))

    def _place_program(self) -> None:
        """Decode `program_id` into block offsets, the most contiguous dimension fastest."""
        tiling = self._tiling
        self._line(f"program = tl.program_id(0).to({self._kernel.index_dtype})")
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
        dims, sizes = self._tiling.dims, self._program.axes.sizes
        name = f"d{dims.index(dim)}"
        spread = ", ".join(":" if other is dim else "None" for other in dims)
        self._line(
            f"{name} = {start} + tl.arange(0, {dim.block})[{spread}].to({self._kernel.index_dtype})"
        )
        if not V.graph.sizevars.statically_known_multiple_of(dim.size, dim.block):
            self._masks[dim] = f"{name}_mask"
            self._line(f"{name}_mask = {name} < {self._text(dim.size)}")
        for run in self._runs[dim]:
            self._define(run, dim, name)
        for axis in reversed(dim.axes[1:]):
            self._line(f"{axis} = {name} % ({self._text(sizes[axis])})")
            self._line(f"{name} = {name} // ({self._text(sizes[axis])})")
        self._line(f"{dim.axes[0]} = {name}")

    def _define(self, run: tuple[sympy.Symbol, ...], dim: Dim, position: str) -> None:
        sizes = self._program.axes.sizes
        faster = dim.axes[dim.axes.index(run[-1]) + 1 :]
        if faster:
            position = f"{position} // ({self._text(sympy.prod(sizes[x] for x in faster))})"
        if run[0] != dim.axes[0]:
            position = f"{position} % ({self._text(sympy.prod(sizes[x] for x in run))})"
        self._line(f"{_joined(run)} = {position}")

    def _runs_in(self, index: sympy.Expr, dim: Dim) -> list[tuple[sympy.Symbol, ...]]:
        """Axes that an index counts as one. Taken apart, Triton could not see that they adjoin."""
        axes = self._program.axes
        strides = axes.strides(index)
        rest = index - sum(stride * axis for axis, stride in strides.items())
        is_linear = sympy.expand(rest).free_symbols.isdisjoint(dim.axes)
        runs = dim.runs(strides, axes.sizes) if is_linear and len(dim.axes) > 1 else ()
        return [run for run in runs if len(run) > 1 and run[-1] in strides]

    def _loop(self, loop: Dim, roots: list[Value]) -> None:
        program, kernel, tiling = self._program, self._kernel, self._tiling
        needed = needed_for(roots, program.values, self._names.__contains__)
        inside = [
            x for x in needed if x in roots or not x.axes.isdisjoint(loop.axes) or not tiling.hoists
        ]
        self._compute([x for x in needed if x not in inside])
        totals = {x: self._accumulator(x) for x in roots if isinstance(x, ir.Reduce)}
        first, step = "0", loop.block
        if loop.role is Role.GRID_STRIDED:
            first, step = f"{SPLIT} * {loop.block}", loop.block * tiling.max_splits
        ahead = ", num_stages=3" if tiling.is_pipelined else ""
        self._line(f"for start in tl.range({first}, {self._text(loop.size)}, {step}{ahead}):")
        body, outer = IndentedBuffer(), dict(self._names)
        with kernel.swap_buffers(body):
            self._enter(loop, "start")
            self._compute(inside, totals)
        with kernel.compute.indent():
            kernel.compute.splice(body)
        self._names = outer | dict.fromkeys(roots)
        for value, total in totals.items():
            self._names[value] = self._reduce(value, total)

    def _accumulator(self, value: ir.Reduce) -> str:
        name = f"total{self._program.values.index(value)}"
        shape, start = self._shape(value.axes | value.reduced), _literal(_IDENTITY[value.kind])
        self._line(f"{name} = tl.full({shape}, {start}, {triton_type(value.dtype)})")
        return name

    def _compute(self, values: list[Value], totals: dict[ir.Reduce, str] | None = None) -> None:
        """Loads come first, so that all of them are in flight at once and precede every store."""
        loads = (x for x in values if isinstance(x, ir.Load))
        early = needed_for(loads, values, self._names.__contains__)
        for value in (*early, *(x for x in values if x not in early)):
            if totals and isinstance(value, ir.Reduce) and value in totals:
                kind, total, term = value.kind, totals[value], self._term(value)
                merged = (
                    f"{total} + {term}" if kind == "sum" else _EXTREMUM.format(kind, total, term)
                )
                self._line(f"{total} = {merged}")
                continue
            self._names[value] = name = self._write(value)
            if is_strict() and not isinstance(value, ir.Store | ir.Lookup | ir.Constant):
                self._line(f"tl.static_assert({name}.dtype == {triton_type(value.dtype)})")

    def _write(self, value: Value) -> Any:
        operands = [self._names[x] for x in value.inputs]
        match value:
            case ir.Apply(op="maximum" | "minimum") if value.dtype == torch.float32:
                text = _EXTREMUM.format(value.op[:3], *operands)
                return self._assign(text, value.dtype, value.axes)
            case ir.Apply():
                return getattr(V.ops, value.op)(*operands)
            case ir.Constant():
                return V.ops.constant(value.number, value.of)
            case ir.Cast():
                options = {"src_dtype": value.source, "use_compute_types": not value.rounds}
                return V.ops.to_dtype(*operands, value.to, **options)
            case ir.Bitcast():
                return V.ops.to_dtype_bitcast(*operands, value.to, value.source)
            case ir.Where():
                return self._assign(
                    "tl.where({}, {}, {})".format(*operands), value.dtype, value.axes
                )
            case ir.Reduce():
                return self._reduce(value, self._term(value))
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
        text = self._text(access.index.xreplace(names))
        spanned = self._program.axes.among(access.index)
        if spanned and self._shape(spanned) == self._shape(axes):
            return f"({text})"
        return f"({text} + tl.zeros({self._shape(axes)}, {self._kernel.index_dtype}))"

    def _load(self, load: ir.Load) -> Any:
        name = load.buffer
        pointer = self._workspace_pointer if name == WORKSPACE else self._kernel.args.input(name)
        options = f", {mask}, other=0.0" if (mask := self._mask(load.axes, load.guard)) else ""
        if not self._program.parallel <= load.axes:
            options += ", eviction_policy='evict_last'"  # Other programs read it too.
        elif self._tiling.evicts_first:
            options += ", eviction_policy='evict_first'"
        text = f"tl.load({pointer} + {self._index(load, load.axes)}{options})"
        if load.stored_as != load.dtype or load.dtype == torch.bool:
            text += f".to({triton_type(load.dtype)})"
        return self._assign(text, load.dtype, load.axes)

    def _store(self, store: ir.Store) -> None:
        name, axes = store.buffer, self._program.stores[store]
        pointer = self._workspace_pointer if name == WORKSPACE else self._kernel.args.output(name)
        if store in self._program.mutations:
            self._line("tl.debug_barrier()")  # Another warp may still have to load it.
        value = self._names[store.value]
        self._line(f"tl.store({pointer} + {self._index(store, axes)}, {value}, {self._mask(axes)})")

    def _lookup(self, value: ir.Lookup) -> Any:
        """Negative numbers count from the end, and a wrong one stops the kernel."""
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
        if mask := self._mask(value.reduced):
            term = f"tl.where({mask}, {term}, {_literal(_IDENTITY[value.kind])})"
        return f"tl.broadcast_to({term}, {self._shape(value.axes | value.reduced)})"

    def _reduce(self, value: ir.Reduce, block: str) -> Any:
        """One dimension at a time: Triton 3.6 miscompiles some reductions of a reshaped block."""
        kind, dtype = value.kind, value.dtype
        for dim in reversed(self._tiling.dims_of(value.reduced)):
            position = self._tiling.dims.index(dim)
            if kind == "sum":
                block = f"tl.sum({block}, {position}, keep_dims=True)"
            else:
                combine = _COMBINE.format(name="{name}", result=_EXTREMUM.format(kind, "a", "b"))
                helper = self._kernel.helper_functions.add(combine)
                block = f"tl.reduce({block}, {position}, {helper}, keep_dims=True)"
        return self._assign(block, dtype, value.axes)


def _joined(run: tuple[sympy.Symbol, ...]) -> sympy.Symbol:
    return symbol(f"{run[0]}_to_{run[-1]}")


def _literal(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'
