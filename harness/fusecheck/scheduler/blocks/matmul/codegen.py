"""Writing a kernel around matmuls as Triton."""

from collections.abc import Collection
from typing import Any

import sympy
import torch
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.utils import triton_type
from torch.utils._ordered_set import OrderedSet

from .. import ir
from ..codegen import Source
from ..dims import Dim
from .tiling import MatmulTiling

_FLOAT8_RUN = 128
"""Hopper's tensor cores add fp8 products in fewer bits than float32, so they get only this many."""


class MatmulSource(Source):
    """Writes a matmul kernel.

    A block's rows are tokens or columns in the loops, and then tokens.
    """

    _tiling: MatmulTiling

    def __init__(self, kernel: TritonKernel, tiling: MatmulTiling, workspace: str | None) -> None:
        super().__init__(kernel, tiling, workspace)
        self._broadcast = {}
        self._as_stored: dict[ir.Value, Any] = {}

    def _enter(self, dim: Dim, start: str) -> None:
        if dim is self._tiling.columns and self._places[dim] == 0:
            self._line(f"first_column = {start}")
            start = "first_column"
        super()._enter(dim, start)

    def _loop(self, loop: Dim, roots: list[ir.Value], is_backwards: bool) -> None:
        tiling = self._tiling
        self._blocks[loop] = loop.block if self._is_last_pass else tiling.statistics_block
        self._stages = tiling.blocks.stages if self._is_last_pass else 1
        super()._loop(loop, roots, is_backwards)

    def _finish_totals(self) -> None:
        if self._is_last_pass:
            columns = self._tiling.columns
            self._places[columns] = 1
            self._enter(columns, "first_column")
            self._names = {x: y for x, y in self._names.items() if x.axes.isdisjoint(columns.axes)}
            self._kernel.cse.invalidate(OrderedSet())
        super()._finish_totals()

    def _total_shape(self, value: ir.Reduce) -> list[int]:
        blocks = self._tiling.blocks
        if not isinstance(value, ir.Dot):
            return super()._total_shape(value)
        if blocks.tokens == 1:
            return [blocks.columns, blocks.inner]
        return [blocks.tokens, blocks.columns][:: -1 if blocks.weights_first else 1]

    def _add_to_total(self, value: ir.Reduce) -> None:
        if not isinstance(value, ir.Dot):
            return super()._add_to_total(value)
        total, blocks = self._totals[value], self._tiling.blocks
        x, weight = map(self._factor, (value.operand, value.weight), value.of)
        if blocks.tokens == 1:
            return self._line(f"{total} += {x}.to(tl.float32) * {weight}.to(tl.float32)")
        if not self._tiling.form.tokens:
            x = f"tl.broadcast_to({x}, {[blocks.tokens, blocks.inner]})"
        left, right = (weight, x) if blocks.weights_first else (x, weight)
        run = f", max_num_imprecise_acc={min(blocks.inner, _FLOAT8_RUN)}"
        options = run if value.of[0].itemsize == 1 else ""
        return self._line(f"{total} = tl.dot({left}, tl.trans({right}), {total}{options})")

    def _factor(self, value: ir.Value, dtype: torch.dtype) -> Any:
        """One factor of a dot, padded with zeros.

        A plain load goes to the tensor cores as it is.
        """
        if isinstance(value, ir.Load) and value.stored_as == dtype:
            return self._as_stored[value]
        text = f"{self._names[value]}.to(tl.float32)"
        if mask := self._mask(self._tiling.loop.axes):
            text = f"tl.where({mask}, {text}, 0.0)"
        return self._assign(f"{text}.to({triton_type(dtype)})", dtype, value.axes)

    def _reduced(self, value: ir.Reduce, block: str) -> str:
        blocks = self._tiling.blocks
        if not isinstance(value, ir.Dot):
            return super()._reduced(value, block)
        if blocks.tokens == 1:
            return f"tl.sum({block}, 1)[None, :]"
        block = f"tl.trans({block})" if blocks.weights_first else block
        # A lone token was repeated, so all rows are the same.
        return block if self._tiling.form.tokens else f"tl.max({block}, 0, keep_dims=True)"

    def _eviction(self, load: ir.Load) -> str | None:
        """Every program reads the tokens, and only one reads a weight."""
        return "first" if load in self._tiling.form.weights else "last"

    def _load(self, load: ir.Load) -> Any:
        stored = self._assign(self._load_text(load, load.axes), load.stored_as, load.axes)
        self._as_stored[load] = stored
        return self._assign(f"{stored}.to({triton_type(load.dtype)})", load.dtype, load.axes)

    def _store_mask(self, axes: Collection[sympy.Symbol]) -> str | None:
        """Every program computes what precedes the matmul, and the first one stores it."""
        mask = self._mask(axes)
        if self._tiling.columns in self._tiling.dims_of(axes):
            return mask
        return " & ".join(filter(None, [mask, "(first_column == 0)"]))
