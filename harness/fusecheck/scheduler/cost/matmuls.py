"""The work of a matmul of few tokens, in cuBLAS and in a block kernel."""

import math

from ...costs.few_tokens import CUBLAS, FEW_TOKENS
from ...costs.work import Work
from ..blocks import ir
from ..blocks.matmul.calls import nest_of
from ..blocks.matmul.tiling import MatmulTiling
from ..blocks.program import estimate
from ..blocks.trace import Nest
from ..blocks.traffic import elements_of
from ..compat.protocols import Snode


def work_of_call(node: Snode) -> Work:
    nest = nest_of(node)
    read = sum(_bytes_of(nest, load) for load in nest.loads)
    return Work(CUBLAS, elements_of(nest, nest.sizes), read=read, written=_bytes_of(nest, nest.store))


def _bytes_of(nest: Nest, access: ir.Access) -> int:
    return elements_of(nest, access.axes) * access.stored_as.itemsize


def work_of_tiling(tiling: MatmulTiling) -> Work:
    program, form, blocks = tiling.program, tiling.form, tiling.blocks
    programs = estimate(tiling.programs)
    steps = math.ceil(estimate(tiling.loop.blocks) / estimate(tiling.splits))
    work = Work(FEW_TOKENS, rows=programs, warps=blocks.warps, steps=steps)
    work.elements = len(program.dots) * programs * steps * blocks.tokens * blocks.columns * blocks.inner
    work.is_pipelined, work.registers = tiling.is_pipelined, tiling.live_registers
    work.read = sum(program.elements(x.axes) * x.stored_as.itemsize for x in program.loads)
    work.written = sum(program.elements(axes) * x.stored_as.itemsize for x, axes in program.stores.items())
    # Each block of columns reads the tokens again, from L2, and computes with them again.
    copies = estimate(tiling.columns.blocks)
    for values in program.computed_in_passes(form.inner):
        for value in values:
            is_shared = value.axes.isdisjoint(form.columns)
            if isinstance(value, ir.Load):
                work.reread += is_shared * copies * program.elements(value.axes) * value.stored_as.itemsize
            elif isinstance(value, ir.Apply | ir.Round):
                op = value.op if isinstance(value, ir.Apply) else "to_dtype"
                work.count(op, programs * steps * tiling.block_of(value.axes))
    work.count("statistics", (len(form.passes) - 1) * math.ceil(estimate(tiling.loop.size) / tiling.statistics_block))
    return work
