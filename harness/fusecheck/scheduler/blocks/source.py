"""Writing a tiled program as Triton. Inductor's own handler spells the elementwise ops."""

import math
from collections.abc import Collection, Iterable
from typing import Any

import sympy
import torch
from torch._inductor.codegen.triton import triton_compute_type
from torch._inductor.utils import IndentedBuffer
from torch._inductor.virtualized import V

from .program import SLOT, TABLE, dtype_of
from .tiling import Dim, Role, Tiling
from .values import Value, lookup_symbol, needed_for, symbol

_IDENTITY = {"sum": 0.0, "max": -math.inf, "min": math.inf}
# One instruction, where the helper of older releases takes three.
_EXTREMUM = "tl.{}imum({}, {}, tl.PropagateNan.ALL)"


class Source:
    """Fills the body of `kernel`, which must be the current one."""

    def __init__(self, kernel: Any, tiling: Tiling, table_pointer: str | None) -> None:
        self._kernel, self._tiling, self._table_pointer = kernel, tiling, table_pointer
        self._program = tiling.program
        self._names: dict[Value, Any] = {}
        self._masks: dict[Dim, str] = {}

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
        """Find this program's block. Neighbours in memory go to neighbouring programs."""
        tiling = self._tiling
        self._line(f"program = tl.program_id(0).to({self._kernel.index_dtype})")
        shared = [dim for dim in tiling.dims if dim.role is Role.SHARED]
        for dim in reversed(shared):
            if dim is shared[0] and not self._program.swept:
                self._enter(dim, f"program * {dim.block}")
            else:
                self._enter(dim, f"program % ({self._text(dim.blocks)}) * {dim.block}")
                self._line(f"program = program // ({self._text(dim.blocks)})")
        if self._program.swept:
            self._line(f"{SLOT} = program")
        for dim in tiling.dims:
            if dim.role is Role.HELD:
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
        for axis in reversed(dim.axes[1:]):
            self._line(f"{axis} = {name} % ({self._text(sizes[axis])})")
            self._line(f"{name} = {name} // ({self._text(sizes[axis])})")
        self._line(f"{dim.axes[0]} = {name}")

    def _loop(self, loop: Dim, roots: list[Value]) -> None:
        program, kernel, tiling = self._program, self._kernel, self._tiling
        needed = needed_for(roots, program.values, self._names.__contains__)
        inside = [
            x for x in needed if x in roots or not x.axes.isdisjoint(loop.axes) or not tiling.hoists
        ]
        self._compute([x for x in needed if x not in inside])
        totals = {x: self._accumulator(x) for x in roots if x.op == "reduce"}
        first, step = "0", loop.block
        if loop.role is Role.SWEPT:
            first, step = f"{SLOT} * {loop.block}", loop.block * tiling.most_slots
        ahead = f", num_stages={tiling.stages}" if tiling.stages > 1 else ""
        self._line(f"for start in tl.range({first}, {self._text(loop.size)}, {step}{ahead}):")
        body, outer = IndentedBuffer(), dict(self._names)
        with kernel.swap_buffers(body):
            self._enter(loop, "start")
            self._compute(inside, totals)
        with kernel.compute.indent():
            kernel.compute.splice(body)
        self._names = outer | dict.fromkeys(roots)
        for value, total in totals.items():
            self._names[value] = self._fold(value, total)

    def _accumulator(self, value: Value) -> str:
        kind, dtype = value.args[:2]
        name = f"total{self._program.values.index(value)}"
        shape = self._shape(value.axes | value.reduced)
        self._line(
            f"{name} = tl.full({shape}, {_literal(_IDENTITY[kind])}, {triton_compute_type(dtype)})"
        )
        return name

    def _compute(self, values: list[Value], totals: dict[Value, str] | None = None) -> None:
        """Loads come first, so that all of them are in flight at once and precede every store."""
        early = needed_for((x for x in values if x.op == "load"), values, self._names.__contains__)
        for value in (*early, *(x for x in values if x not in early)):
            if totals and value in totals:
                kind, total, term = value.args[0], totals[value], self._term(value)
                merged = (
                    f"{total} + {term}" if kind == "sum" else _EXTREMUM.format(kind, total, term)
                )
                self._line(f"{total} = {merged}")
            else:
                self._names[value] = getattr(self, f"_write_{value.op}", self._elementwise)(value)

    def _elementwise(self, value: Value) -> Any:
        args = [self._names[x] if isinstance(x, Value) else x for x in value.args]
        if value.op in ("maximum", "minimum") and all(x.dtype == torch.float32 for x in args):
            return self._assign(_EXTREMUM.format(value.op[:3], *args), torch.float32, value.axes)
        return getattr(V.ops, value.op)(*args, **value.kwargs)

    def _mask(self, axes: Collection[sympy.Symbol], guard: Value | None = None) -> str | None:
        masks = [self._masks[dim] for dim in self._tiling.dims_of(axes) if dim in self._masks]
        if guard is not None:
            masks.append(str(self._names[guard]))
        return " & ".join(masks) or None

    def _index(self, access: Value, axes: Collection[sympy.Symbol]) -> str:
        """The access's index, as a block that spans `axes`."""
        lookups = access.args[3:]
        names = {lookup_symbol(i): symbol(str(self._names[x])) for i, x in enumerate(lookups)}
        text = self._text(access.index.xreplace(names))
        spanned = self._program.axes.among(access.index)
        if spanned and self._shape(spanned) == self._shape(axes):
            return f"({text})"
        return f"({text} + tl.zeros({self._shape(axes)}, {self._kernel.index_dtype}))"

    def _write_load(self, load: Value) -> Any:
        name, dtype = load.buffer, dtype_of(load.buffer)
        pointer = self._table_pointer if name == TABLE else self._kernel.args.input(name)
        options = f", {mask}, other=0.0" if (mask := self._mask(load.axes, load.args[2])) else ""
        if not self._program.parallel <= load.axes:
            options += ", eviction_policy='evict_last'"  # Other programs read it too.
        elif self._tiling.streams:
            options += ", eviction_policy='evict_first'"
        text = f"tl.load({pointer} + {self._index(load, load.axes)}{options})"
        if dtype in (torch.float16, torch.bfloat16):
            return self._assign(f"{text}.to(tl.float32)", torch.float32, load.axes)
        return self._assign(
            f"{text}.to(tl.int1)" if dtype == torch.bool else text, dtype, load.axes
        )

    def _write_store(self, store: Value) -> None:
        name, axes = store.buffer, self._program.stores[store]
        pointer = self._table_pointer if name == TABLE else self._kernel.args.output(name)
        if store in self._program.mutations:
            self._line("tl.debug_barrier()")  # Another thread may hold the same element.
        value = self._names[store.args[2]]
        self._line(f"tl.store({pointer} + {self._index(store, axes)}, {value}, {self._mask(axes)})")

    def _write_index_expr(self, value: Value) -> Any:
        dtype = value.args[0]
        dtype = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
        text = f"{self._index(value, value.axes)}.to({triton_compute_type(dtype)})"
        return self._assign(text, dtype, value.axes)

    def _write_lookup(self, value: Value) -> Any:
        """A loaded index: negative ones count from the end, and a wrong one stops the kernel."""
        operand, size, guard, check, wrap = value.args
        index, end = self._names[operand], self._text(size)
        if wrap:
            text = f"tl.where({index} < 0, {index} + {end}, {index})"
            index = self._assign(text, index.dtype, operand.axes)
        if check and torch._inductor.config.assert_indirect_indexing:
            valid = f"(0 <= {index}) & ({index} < {end})"
            if mask := self._mask(value.axes, guard):
                valid = f"({valid}) | ~({mask})"
            self._line(f'tl.device_assert({valid}, "index out of bounds: 0 <= {index} < {end}")')
        return index

    def _write_choose(self, value: Value) -> Any:
        mask, chosen = (self._names[x] for x in value.args[:2])
        other = f"tl.full({self._shape(())}, {_literal(value.args[2])}, {chosen}.dtype)"
        return self._assign(f"tl.where({mask}, {chosen}, {other})", chosen.dtype, value.axes)

    def _write_reduce(self, value: Value) -> Any:
        return self._fold(value, self._term(value))

    def _term(self, value: Value) -> str:
        """A reduction's operand, with the identity in the padding."""
        kind, dtype, operand, _ = value.args
        term = f"{self._names[operand]}.to({triton_compute_type(dtype)})"
        if mask := self._mask(value.reduced):
            term = f"tl.where({mask}, {term}, {_literal(_IDENTITY[kind])})"
        return f"tl.broadcast_to({term}, {self._shape(value.axes | value.reduced)})"

    def _fold(self, value: Value, block: str) -> Any:
        kind, dtype = value.args[:2]
        reduced = self._tiling.dims_of(value.reduced)
        whole = zip(self._tiling.dims, self._shape(value.axes | value.reduced), strict=True)
        shape, positions = _merge_neighbours((size, dim in reduced) for dim, size in whole)
        text = f"tl.reshape({block}, {shape})"
        for position in positions:
            if kind == "sum":
                text = f"tl.sum({text}, {position}, keep_dims=True)"
            else:
                combine = f"@triton.jit\ndef {{name}}(a, b):\n    return {_EXTREMUM.format(kind, 'a', 'b')}\n"
                helper = self._kernel.helper_functions.add(combine)
                text = f"tl.reduce({text}, {position}, {helper}, keep_dims=True)"
        return self._assign(f"tl.reshape({text}, {self._shape(value.axes)})", dtype, value.axes)


def _merge_neighbours(dims: Iterable[tuple[int, bool]]) -> tuple[list[int], list[int]]:
    """A shape with adjacent reduced dimensions as one, which threads finish in one exchange."""
    shape: list[int] = []
    positions: list[int] = []
    for size, is_reduced in dims:
        if is_reduced and positions and positions[-1] == len(shape) - 1:
            shape[-1] *= size
        else:
            positions += [len(shape)] * is_reduced
            shape.append(size)
    return shape, positions


def _literal(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'
