"""A mix-order reduction adds rows beyond the last one to its column results.

Defect: if the row count is not a multiple of the kernel's block, a column sum such as
`x.exp().sum(0)` is silently too large.

Cause: the last block's spare rows are loaded as zeros, computed like any other, and added in.

Fix: keep rows beyond the last one out of a mix-order reduction's column results.

Safe because: it replaces only the spare rows' terms, by the reduction's identity. A kernel is left
alone if it has no spare rows or their terms are 0 anyway, as in a norm's backward.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from torch._inductor import config
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.virtualized import V

from ...failures import fired

_LARGEST_UNTUNED_BLOCK = 16
_ARITHMETIC: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "truediv": operator.truediv,
    "sqrt": math.sqrt,
    "rsqrt": lambda x: 1 / math.sqrt(x),
}
_FINITE = object()
"""Stands for a value that is made of real data. None stands for an unknown value."""


def mask_spare_rows(
    stock: Callable[..., None],
    kernel: TritonKernel,
    name: str,
    reduction: str,
    term: Any,
    *args: Any,
) -> None:
    if _may_have_spare_rows(kernel) and (reduction != "sum" or _spare_term(kernel) != 0):
        fired(__name__)
        masked = f"tl.where(xmask, {term}, {1 if reduction == 'prod' else 0})"
        term = kernel.cse.generate(kernel.compute, masked, dtype=term.dtype, shape=term.shape)
    stock(kernel, name, reduction, term, *args)


def _may_have_spare_rows(kernel: TritonKernel) -> bool:
    block = kernel.rsplit_size if config.coordinate_descent_tuning else _LARGEST_UNTUNED_BLOCK
    fills_blocks = V.graph.sizevars.statically_known_multiple_of(kernel.numels["x"], block)
    return not fills_blocks and not kernel._has_constant_xmask()


def _spare_term(kernel: TritonKernel) -> Any:
    """What a spare row adds to the reduction that is being generated."""
    body = kernel.current_node._body
    row_loops, rows = set(), 1
    for loop, size in zip(body.iter_vars, body.sizes[0], strict=True):
        if not V.graph.sizevars.statically_known_equals(rows, kernel.numels["x"]):
            row_loops.add(loop)
            rows *= size
    values: dict[Any, Any] = {}
    for node in body.root_block.graph.find_nodes(op="call_method", target="load"):
        _, buffer, index = node.args
        if buffer not in kernel.store_buffer_names:
            loops = body.indexing_exprs[index.args[0]].free_symbols
            if loops <= {*body.iter_vars, *V.graph.sizevars.shape_env.var_to_range}:
                values[node] = 0.0 if loops & row_loops else _FINITE
    for node in body.root_block.graph.nodes:
        if node.target == "partial_accumulate":
            return values.get(node.args[3])
        if node.target == "constant":
            values[node] = node.args[1] if math.isfinite(node.args[1]) else None
        elif node.target == "to_dtype" and node.args[2].is_floating_point:
            values[node] = values.get(node.args[1])
        elif node.target in _ARITHMETIC:
            values[node] = _apply(node.target, [values.get(x) for x in node.args[1:]])
    return None


def _apply(op: str, operands: list[Any]) -> Any:
    if None in operands:
        return None
    if _FINITE not in operands:
        try:
            return _ARITHMETIC[op](*operands)
        except (ArithmeticError, ValueError):
            return None
    if op == "mul" and 0 in operands:
        return 0.0
    return _FINITE if op in ("add", "sub", "mul", "neg") else None
