"""A call to cuBLAS as a nest of loops, if it multiplies tokens by a weight."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir as inductor_ir
from torch._inductor.virtualized import V

from ...compat.protocols import Snode
from .. import dtypes, ir
from ..trace import Nest

_LEAST_SIDE = 256
"""The shortest side of a weight that we take. Smaller weights were not measured."""
_HOPPER = 9
_FLOAT8 = torch.float8_e4m3fn, torch.float8_e5m2
_OPERANDS = {
    "mm": ("x", "weight"),
    "addmm": ("bias", "x", "weight"),
    "bias_addmm": ("bias", "x", "weight"),
    "_scaled_mm": ("x", "weight", "token_scale", "column_scale", "bias"),
}


def operands_of(node: Snode) -> dict[str, Any] | None:
    """A matmul call's operands by their roles, or None if no block kernel can do its work."""
    call = node.node
    if (
        type(call) is not inductor_ir.ExternKernelOut
        or type(call.layout) is not inductor_ir.FixedLayout
    ):
        return None
    op = str(call.python_kernel_name).removeprefix("extern_kernels.")
    if op not in _OPERANDS or call.constant_args or not _is_plain(call.kwargs):
        return None
    if not 2 <= len(call.inputs) <= len(_OPERANDS[op]) or not _is_measured(op, call.get_device()):
        return None
    operands = dict(zip(_OPERANDS[op], call.inputs, strict=False))
    if any(x.get_dtype() != V.graph.get_dtype(x.get_name()) for x in call.inputs):
        return None
    factors = {operands[name].get_dtype() for name in ("x", "weight")}
    if not factors <= {*(_FLOAT8 if op == "_scaled_mm" else dtypes.HALVES)}:
        return None
    tokens, columns = call.get_size()
    fits = all(
        sympy.sympify(x).is_Integer and x >= _LEAST_SIDE for x in operands["weight"].get_size()
    )
    shapes = {"token_scale": (tokens, 1), "column_scale": (1, columns), "bias": (tokens, columns)}
    broadcasts = all(_broadcasts(operands[x], shapes[x]) for x in shapes if x in operands)
    return operands if fits and broadcasts and tokens != 0 else None


def _is_plain(options: dict[str, Any]) -> bool:
    factors = {
        name: x for name, x in options.items() if name not in ("out_dtype", "use_fast_accum")
    }
    return all(name in ("alpha", "beta") and x == 1 for name, x in factors.items())


def _is_measured(op: str, device: torch.device) -> bool:
    """Whether the call runs the kernel that we measured: torch's own, on Hopper.

    A program may replace that kernel, as vLLM does to get the same results for any batch.
    """
    is_replaced = f"aten/{op.removeprefix('bias_')}/CUDA" in torch.library._impls
    is_hopper = device.type == "cuda" and torch.cuda.get_device_properties(device).major == _HOPPER
    return is_hopper and not is_replaced


def _broadcasts(tensor: Any, shape: Sequence[Any]) -> bool:
    sizes = tensor.get_size()
    is_float = tensor.get_dtype() in (torch.float32, *dtypes.HALVES)
    pairs = zip(reversed(sizes), reversed(shape), strict=False)
    return is_float and len(sizes) <= 2 and all(size in (1, whole) for size, whole in pairs)


def nest_of(node: Snode) -> Nest:
    """The matmul call as a nest of loops. `operands_of(node)` must not be None."""
    known: dict[str, Nest] = vars(node)
    if "fusecheck_nest" not in known:
        known["fusecheck_nest"] = _traced(node, operands_of(node) or {})
    return known["fusecheck_nest"]


def _traced(node: Snode, operands: dict[str, Any]) -> Nest:
    call = node.node
    lengths = map(sympy.sympify, (*call.get_size(), operands["weight"].get_size()[0]))
    loops = {ir.symbol(f"i{at}"): length for at, length in enumerate(lengths)}
    sizes = {loop: length for loop, length in loops.items() if length != 1}
    token, column, inner = (loop if loop in sizes else sympy.S.Zero for loop in loops)
    values = ir.Values(sizes)

    def index_into(tensor: Any, *at: sympy.Expr) -> sympy.Expr:
        shape = tensor.get_size()
        place = [0 if size == 1 else x for size, x in zip(shape, at[2 - len(shape) :], strict=True)]
        return sympy.sympify(tensor.make_indexer()(place))

    def load(role: str, *at: sympy.Expr) -> ir.Load:
        tensor = operands[role]
        return values.add(
            ir.Load(index_into(tensor, *at), (), tensor.get_name(), tensor.get_dtype())
        )

    x, weight = load("x", token, inner), load("weight", inner, column)
    result: ir.Value = values.add(
        ir.Dot("sum", x, (inner,), weight, (x.stored_as, weight.stored_as))
    )
    for role, op in (("token_scale", "mul"), ("column_scale", "mul"), ("bias", "add")):
        if role in operands:
            result = values.apply(op, result, load(role, token, column))
    result = values.cast(result, dtypes.in_registers(call.get_dtype()))
    values.add(
        ir.Store(index_into(call, token, column), (), call.get_name(), call.get_dtype(), result)
    )
    return Nest([node], sizes, values.all())
