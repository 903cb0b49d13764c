"""A combo kernel fails to compile with a reduction of dynamic but bounded width.

Defect: with `combo_kernels=True`, two such reductions fail to compile with "Dynamic shape on
reduction dimension is not supported".

Cause: the bound makes the reduction persistent, so one block must hold a whole row. An ordinary
kernel sizes that block by the bound; a combo kernel knows only how to size it by a constant width.

Fix: let a combo kernel hold a reduction whose width is dynamic but bounded.

Safe because: the block is the one that the reduction gets in a kernel of its own, and the true
width still arrives as an argument and masks the block. Stock raises wherever this applies.

Upstream: pytorch#187269.
"""

from collections.abc import Callable
from typing import Any

import sympy
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.utils import IndentedBuffer
from torch._inductor.virtualized import V

from ....common.patches import Patches
from ...failures import fired


def declare_sizes(
    stock: Callable[..., list[str]], combo: Any, code: Any, kernel: TritonKernel, num: int
) -> list[str]:
    bounded = [
        tree
        for tree in kernel.range_trees
        if tree.is_reduction
        and kernel.persistent_reduction
        and not isinstance(V.graph.sizevars.simplify(tree.numel), int | sympy.Integer)
    ]
    if not bounded:
        return stock(combo, code, kernel, num)
    fired(__name__)
    # Stock declares the blocks as if the widths were at their bounds; we drop those widths.
    declarations = IndentedBuffer()
    with Patches() as patches:
        for tree in bounded:
            patches.replace(tree, "numel", sympy.Integer(kernel._get_persistent_RBLOCK(tree.numel)))
        numbered = stock(combo, declarations, kernel, num)
    widths = [f"{tree.prefix}numel" for tree in bounded]
    for line in declarations.getvalue().splitlines():
        if line.partition(" = ")[0] not in widths:
            code.writeline(line)
    return [*numbered, *widths]
