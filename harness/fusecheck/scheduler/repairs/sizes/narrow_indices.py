"""Index arithmetic overflows 32 bits where the program's does not.

Defect: `torch.arange(16) * 1_000_000_007 % 13` is silently wrong, and `out[rows] = x` with int32
rows stores outside a buffer of over 2**31 elements. Positions in int16 are wrong the other way, and
do not wrap around.

Cause: arithmetic on `arange` is folded into the kernel's index, whose width follows from the sizes
of its buffers alone. And a loaded index keeps its own dtype when it is multiplied by a stride.

Fix: compute indices as wide as the program does.

Safe because: integers get the width that the program gives them. A kernel stays at 32 bits if a
bound on each step of its arithmetic fits, which at dynamic sizes is guarded as stock guards its
buffers' sizes.

Upstream: torchtitan#2430.
"""

from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch._inductor.codegen.simd_kernel_features import SIMDKernelFeatures
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.loop_body import LoopBody
from torch._inductor.virtualized import V

from ...failures import fired
from ...ranges import Unprovable, guard_int32, guards_for_int32, range_of

_BOUNDS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("add", "sub", "where", "maximum", "minimum", "neg", "abs"), sympy.Add),
    "mul": sympy.Mul,
    "square": lambda bound: bound**2,
}


def unless_it_wraps(folded: Any) -> Any:
    """Refuse to fold arithmetic in 8 or 16 bits, which wraps around where an index would not."""
    is_narrow = getattr(folded, "dtype", None) in (torch.int8, torch.uint8, torch.int16)
    if not is_narrow or folded.is_constant():
        return folded
    fired(__name__)
    return NotImplemented


def widened(stock: Callable[..., Any], ops: Any, index: Any, *args: Any, **kwargs: Any) -> Any:
    is_wide = isinstance(ops.kernel, TritonKernel) and ops.kernel.index_dtype == "tl.int64"
    if is_wide and getattr(index, "dtype", torch.int64) != torch.int64:
        fired(__name__)
        index = V.ops.to_dtype(index, torch.int64)
    return stock(ops, index, *args, **kwargs)


def wide_enough(stock: Callable[..., torch.dtype], features: SIMDKernelFeatures) -> torch.dtype:
    if not hasattr(features, "fusecheck_index_dtype"):
        dtype = stock(features)
        features.fusecheck_index_dtype = (
            dtype if dtype == torch.int64 or _fits(features) else torch.int64
        )
    found: torch.dtype = features.fusecheck_index_dtype
    return found


def _fits(features: SIMDKernelFeatures) -> bool:
    elements = features.numel * features.reduction_numel  # Stock has guarded this.
    bounds = {
        x for node in features.scheduler_nodes() for x in _bounds_in(getattr(node, "_body", None))
    }
    unsure = (x for x in bounds if not V.graph.sizevars.statically_known_leq(x, elements))
    guards = guards_for_int32(unsure)
    guard_int32(guards or ())
    if guards is None:
        fired(__name__)
    return guards is not None


def _bounds_in(body: LoopBody) -> Iterator[sympy.Expr]:
    """Yield bounds on the indices that are used as numbers, and on arithmetic among them."""
    if body is None:
        return
    largest = {name: size - 1 for name, size in body.var_ranges.items()}
    largest |= body.indirect_var_ranges
    for block in (body.root_block, *body.subblocks.values()):
        known: dict[Any, sympy.Expr] = {}
        for node in block.graph.nodes:
            if node.target == "index_expr" and node.args[2] != torch.int32:
                index = body.indexing_exprs[node.args[1].args[0]]
                try:
                    reach = range_of(index, largest)
                except Unprovable:
                    continue
                if not index.has(sympy.Float):
                    yield from reach.bounds
                if node.args[2] == torch.int64:
                    known[node] = reach.value
            elif node.target in _BOUNDS:
                operands = node.args[2:] if node.target == "where" else node.args[1:]
                if all(operand in known for operand in operands):
                    known[node] = _BOUNDS[node.target](*(known[x] for x in operands))
                    yield known[node]
