"""The scheduler's node for a block kernel."""

from collections.abc import Sequence

import sympy
from torch._inductor.scheduler import FusedSchedulerNode

from ..compat.nodes import unfused
from ..compat.protocols import Schedule, Snode
from .ir import Reduce
from .kernels import Kernels
from .program import BlockProgram


def loops_of(program: BlockProgram) -> tuple[sympy.Expr, sympy.Expr]:
    """The program's number of rows and the length of a row, as Inductor counts a kernel's loops."""
    widest = max((x.axes | x.reduced for x in program.values), key=program.elements)
    kept = program.parallel if program.reduces_rows else program.parallel - program.grid_strided
    if program.dots:
        widest, kept = program.dots[0].axes | program.dots[0].reduced, program.dots[0].axes
    rows, row = (
        sympy.prod((program.axes.sizes[axis] for axis in axes), sympy.S.One)
        for axes in (kept, widest - kept)
    )
    return rows, row


class BlockNode(FusedSchedulerNode):
    def __init__(self, scheduler: Schedule, replaced: Sequence[Snode], kernels: Kernels) -> None:
        self.replaced, nodes = replaced, unfused(replaced)
        group = nodes[0].get_device(), loops_of(kernels.main.program)
        for node in nodes:  # Inductor expects each part of a fused node to have loops.
            vars(node).setdefault("group", group)
        super().__init__(scheduler, nodes)
        self.kernels, self.group = kernels, group

    @property
    def column_reductions(self) -> set[str]:
        """The kinds of reduction (`sum`, `max`, `min`) that the finishing kernel completes."""
        values = self.kernels.finish.program.values if self.kernels.finish else ()
        return {value.kind for value in values if isinstance(value, Reduce)}

    @property
    def workspace_shape(self) -> tuple[sympy.Expr, sympy.Expr] | None:
        kernels = self.kernels
        return (kernels.main.splits, kernels.workspace_width) if kernels.finish else None
