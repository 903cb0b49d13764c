"""The work of a matmul of few tokens, in cuBLAS and in a block kernel."""

import math

from ...costs.few_tokens import CUBLAS, GROUP_MMA, ONE_TOKEN, WARP_MMA
from ...costs.work import Work
from ..blocks import ir
from ..blocks.matmul.calls import nest_of
from ..blocks.matmul.tiling import MatmulTiling
from ..blocks.program import estimate
from ..blocks.trace import Nest
from ..blocks.traffic import elements_of
from ..compat.protocols import Snode

_OF_A_FUNCTION = 10
"""The simple ops that take as long as an expensive one."""


def work_of_call(node: Snode) -> Work:
    nest = nest_of(node)
    (dot,) = (value for value in nest.values if isinstance(value, ir.Dot))
    work = Work(CUBLAS, elements_of(nest, nest.sizes), written=_bytes_of(nest, nest.store))
    work.read = sum(_bytes_of(nest, load) for load in nest.loads)
    work.tokens = elements_of(nest, dot.operand.axes - dot.reduced)
    work.depth = elements_of(nest, dot.reduced) * dot.of[1].itemsize
    return work


def _bytes_of(nest: Nest, access: ir.Access) -> int:
    return elements_of(nest, access.axes) * access.stored_as.itemsize


def work_of_tiling(tiling: MatmulTiling) -> Work:
    program, form, blocks = tiling.program, tiling.form, tiling.blocks

    def size(access: ir.Access) -> int:
        return program.elements(access.axes) * access.stored_as.itemsize

    is_wide = max(blocks.tokens, blocks.columns) >= 64
    kind = ONE_TOKEN if blocks.tokens == 1 else GROUP_MMA if is_wide else WARP_MMA
    work = Work(kind, rows=estimate(tiling.programs), warps=blocks.warps, tokens=blocks.tokens)
    work.elements = sum(program.elements(dot.axes | dot.reduced) for dot in program.dots)
    work.read, work.written = sum(map(size, program.loads)), sum(map(size, program.stores))
    work.steps = math.ceil(estimate(tiling.loop.blocks) / estimate(tiling.splits))
    work.depth = work.steps * blocks.inner * sum(dot.of[1].itemsize for dot in program.dots)
    work.shared = tiling.exchange_bytes * tiling.is_pipelined
    early_steps = math.ceil(estimate(tiling.loop.size) / tiling.statistics_block)
    work.early_steps = (len(form.passes) - 1) * early_steps
    # Each block of columns reads the tokens again, from L2, and computes with them again.
    for value in (x for values in program.computed_in_passes(form.inner) for x in values):
        if isinstance(value, ir.Load) and value.axes.isdisjoint(form.columns):
            work.reread += estimate(tiling.columns.blocks) * size(value)
        elif isinstance(value, ir.Apply | ir.Round):
            cost = _OF_A_FUNCTION if ir.is_expensive(value) else 1
            work.count("add", cost * work.rows * work.steps * tiling.block_of(value.axes))
    if blocks.tokens > 1 and not form.tokens:
        # A lone token is spread over a block in registers, so its load is not pipelined.
        work.count("add", _OF_A_FUNCTION * work.rows * work.steps * blocks.tokens * blocks.inner)
    return work
