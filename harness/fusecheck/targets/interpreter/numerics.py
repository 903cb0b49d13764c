"""The arithmetic that Triton's interpreter lacks: bf16, fp8 and libdevice."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, _get_np_dtype, interpreter_semantic

from . import CannotInterpret

# NumPy has none of these, so the interpreter holds their bits as unsigned integers.
_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_RESULT_TYPES = {"ilogb": tl.int32, "llrint": tl.int64, "signbit": tl.int32}
_INSTRUCTIONS = {"fma.rn.f32 $0, $1, $2, $3;": "fma", "rcp.approx.ftz.f32 $0, $1;": "rcp"}
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
    "erfcx": torch.special.erfcx,
    "finite": torch.isfinite,
    "fma": lambda x, y, z: x.double() * y.double() + z.double(),
    "ilogb": lambda x: torch.frexp(x).exponent - 1,
    "isfinited": torch.isfinite,
    "j0": torch.special.bessel_j0,
    "j1": torch.special.bessel_j1,
    "llrint": torch.round,
    "nearbyint": torch.round,
    "rcp": torch.reciprocal,
    "rint": torch.round,
    "round": lambda x: torch.trunc(x.double() + 0.5 * x.sign()),
    "y0": torch.special.bessel_y0,
    "y1": torch.special.bessel_y1,
}


def values(handle: Any) -> np.ndarray:
    """The numbers in `handle`, in a dtype that NumPy can compute with."""
    narrow = _NARROW.get(handle.dtype.scalar.name)
    if narrow is None:
        return handle.data
    bits = torch.from_numpy(np.array(handle.data).view(f"i{narrow.itemsize}"))
    return bits.view(narrow).float().numpy()


def rounded(numbers: np.ndarray, dtype: Any) -> Any:
    """A handle of `dtype`, rounded to nearest even."""
    narrow = _NARROW.get(dtype.name)
    if narrow is None:
        return TensorHandle(numbers.astype(_get_np_dtype(dtype), copy=False), dtype)
    wide = torch.from_numpy(np.array(numbers, dtype=np.float32))
    if narrow.itemsize == 1:  # The GPU's conversion to fp8 saturates.
        wide = wide.clamp(torch.finfo(narrow).min, torch.finfo(narrow).max)
    bits = wide.to(narrow).view(torch.int8 if narrow.itemsize == 1 else torch.int16)
    return TensorHandle(bits.numpy().view(_get_np_dtype(dtype)), dtype)


def cast(builder: Any, source: Any, dtype: Any, rounding: Any = None) -> Any:
    return rounded(values(source), dtype.scalar)


def binary_op(stock: Callable[..., Any], builder: Any, left: Any, right: Any, op: Any) -> Any:
    dtype = left.dtype.scalar
    if dtype.name in _NARROW:
        result = op(values(left), values(right))
        return rounded(result, tl.int1 if result.dtype == np.bool_ else dtype)
    handle = stock(builder, left, right, op)
    # The interpreter labels a comparison's result with the type of its operands.
    return TensorHandle(handle.data, tl.int1) if handle.data.dtype == np.bool_ else handle


def dot(builder: Any, left: Any, right: Any, total: Any, *options: Any) -> Any:
    product = np.matmul(values(left), values(right), dtype=total.data.dtype)
    return TensorHandle(total.data + product, total.dtype.scalar)


def bf16_constant(builder: Any, value: float) -> Any:
    return rounded(np.array([value]), tl.bfloat16)


def erf(builder: Any, handle: Any) -> Any:
    return rounded(torch.erf(torch.tensor(values(handle))).numpy(), handle.dtype.scalar)


def libdevice_function(name: str) -> Callable[..., Any]:
    plain = name.removeprefix("fast_").removesuffix("_rn")
    spellings = (plain, plain.removesuffix("f"))
    found = (_FUNCTIONS.get(x) or getattr(torch, x, None) for x in spellings)
    function = next(filter(None, found), None)

    def apply(*args: Any) -> Any:
        if function is None:
            raise CannotInterpret(f"libdevice.{name} is not emulated")
        tensors = [interpreter_semantic.to_tensor(arg) for arg in args]
        result = function(*(torch.tensor(values(tensor.handle)) for tensor in tensors))
        usual = tl.int1 if result.dtype == torch.bool else tensors[0].dtype
        dtype = _RESULT_TYPES.get(name, usual)
        is_block = any(tensor.type.is_block() for tensor in tensors)
        kind = tl.block_type(dtype, list(result.shape)) if is_block else dtype
        return tl.tensor(rounded(result.numpy(), dtype), kind)

    return apply


def inline_assembly(asm: str, constraints: str, args: Any, *_: Any, **__: Any) -> Any:
    """The single instructions from which Inductor builds `atan`, from 2.14."""
    name = _INSTRUCTIONS.get(asm)
    if name is None:
        raise CannotInterpret("a kernel has inline assembly")
    return libdevice_function(name)(*args)
