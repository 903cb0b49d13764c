"""The elementwise ops that block kernels know, and the dtypes that each takes and gives."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch._inductor.codegen.common import pointwise_overrides_data


class Unsupported(Exception):
    """Raised when no block kernel can take some nodes, which then stay as Inductor had them."""


FLOATS = frozenset({torch.float32, torch.float64})
SIGNED = frozenset({torch.int8, torch.int16, torch.int32, torch.int64})
INTEGERS = SIGNED | {torch.uint8, torch.uint16, torch.uint32, torch.uint64}
WORDS = frozenset({torch.int32, torch.int64})
BOOL = frozenset({torch.bool})
HALVES = frozenset({torch.float16, torch.bfloat16})
NUMBERS = FLOATS | INTEGERS
ALL = NUMBERS | BOOL | HALVES | {torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu}
"""The 16-bit and 8-bit floats are only moved and cast."""


@dataclass(frozen=True)
class Signature:
    """The dtypes that an op takes and gives. All of its operands have the same dtype."""

    operands: int | None
    takes: frozenset[torch.dtype]
    is_test: bool = False
    """Whether it gives a bool, and not the operands' dtype."""


def _each(names: str, signature: Signature) -> dict[str, Signature]:
    return dict.fromkeys(names.split(), signature)


SIGNATURES = {
    # Special functions, such as lgamma.
    **{x: Signature(None, FLOATS) for x, data in pointwise_overrides_data.items() if data.triton},
    **_each("reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p", Signature(1, FLOATS)),
    **_each("sin cos tan sinh cosh tanh erf erfc sigmoid", Signature(1, FLOATS)),
    **_each("floor ceil round trunc", Signature(1, FLOATS)),
    **_each("truediv div_rn pow copysign", Signature(2, FLOATS)),
    **_each("fma", Signature(3, FLOATS)),
    **_each("neg abs square relu sign", Signature(1, NUMBERS)),
    **_each("add sub mul maximum minimum fmod remainder", Signature(2, NUMBERS)),
    **_each("floordiv truncdiv mod lshift rshift", Signature(2, INTEGERS)),
    **_each("bitwise_left_shift bitwise_right_shift", Signature(2, INTEGERS)),
    **_each("and_ or_ xor bitwise_and bitwise_or bitwise_xor", Signature(2, INTEGERS | BOOL)),
    **_each("bitwise_not", Signature(1, INTEGERS | BOOL)),
    **_each("logical_and logical_or logical_xor", Signature(2, BOOL)),
    **_each("logical_not", Signature(1, NUMBERS | BOOL, is_test=True)),
    **_each("isnan isinf signbit", Signature(1, FLOATS, is_test=True)),
    **_each("eq ne", Signature(2, NUMBERS | BOOL, is_test=True)),
    **_each("lt le gt ge", Signature(2, NUMBERS, is_test=True)),
}
SIGNATURES.pop("ldexp", None)  # Its operands differ in dtype.
EXPENSIVE = ("exp", "expm1", "log", "log1p", "sigmoid", "tanh", "erf", "sin", "cos", "pow", "sqrt")
"""These ops take about ten instructions each, where a simple op takes one."""
TRIGONOMETRY = ("sin", "cos")
"""These ops take several times as many instructions as the other expensive ones."""


def known(dtype: torch.dtype) -> torch.dtype:
    if dtype not in ALL:
        raise Unsupported(f"the dtype {dtype}")
    return dtype


def in_registers(dtype: torch.dtype) -> torch.dtype:
    """As in Inductor's kernels, 16-bit floats are computed in float32."""
    return torch.float32 if dtype in HALVES else known(dtype)


def result_of(op: str, operands: Sequence[torch.dtype]) -> torch.dtype:
    signature = SIGNATURES.get(op)
    if signature is None:
        raise Unsupported(f"the op {op}")
    fits = len(set(operands)) == 1 and operands[0] in signature.takes
    if not fits or signature.operands not in (None, len(operands)):
        raise Unsupported(f"{op} of {', '.join(map(str, operands))}")
    return torch.bool if signature.is_test else operands[0]


def common(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    """The promoted dtype, for the few lowerings that mix dtypes.

    Raises Unsupported unless torch and Triton promote them alike.
    """
    distinct = set(dtypes)
    if len(distinct) == 1:
        return dtypes[0]
    numbers = distinct - BOOL
    if numbers <= FLOATS | SIGNED:
        return max(numbers, key=lambda dtype: (dtype in FLOATS, dtype.itemsize))
    raise Unsupported(f"a mix of {', '.join(map(str, dtypes))}")
