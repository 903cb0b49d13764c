"""What chooses a library's kernel: a call's operands, its other arguments and torch's switches.

The same rules serve a call in a graph and one in eager.
"""

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ..plan.launch import Launch

VECTOR_BYTES, MOST_OPERANDS = 16, 4
_TELLS_NOTHING = re.compile(
    r"(?<!kernel_)(?<!window_)size|shape|sections|keepdim|index|idx|seed|offset|^max_|^cum_"
    r"|^(start|end|low|high|from|to|shifts|diagonal|rank|device|layout|pin_memory|non_blocking)$"
)
"""Arguments that choose no kernel: sizes, which the operands tell, and positions or limits."""
_CHOOSES_TILES = re.compile(r"block|tile|split|stage|warp|window|group_size|chunk|algo", re.I)
_ARE_ONE_BY_DEFAULT = "stride", "dilation", "groups"
_HAS_TWO_ALGORITHMS = re.compile(r"convolution|attention.*backward|index|scatter|embedding|cumsum")


def describe_call(launch: Launch, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Set the arguments of a launch that has its operands. A tensor in `args` may be a stand-in."""
    if not isinstance(op, torch._ops.OpOverload) and args:
        op, *args = args  # A higher-order op that only adds to a call, such as its random state.
    if isinstance(op, torch._ops.OpOverload):
        launch.arguments = dict(_arguments(op, args, kwargs, launch))
        launch.arguments |= _switches(op.name(), launch)


def _arguments(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], launch: Launch
) -> Iterator[tuple[str, str]]:
    for position, name, default in _telling_arguments(op):
        value = args[position] if position < len(args) else kwargs.get(name, default)
        if name in ("dim", "dims") and launch.operands and (rank := len(launch.operands[0].shape)):
            dims = value if isinstance(value, list | tuple) else [value]
            if dims and all(type(dim) is int for dim in dims):
                yield name, ",".join(map(str, sorted(dim % rank for dim in dims)))
        elif isinstance(value, float):
            yield from [(name, "on")] * bool(value and "dropout" in name)
        elif (text := _text(value)) and text != _text(default):
            is_own_number = op.namespace != "aten" and not isinstance(value, bool)
            if not is_own_number or (_CHOOSES_TILES.search(name) and not name.endswith("sizes")):
                yield name, text


@functools.cache
def _telling_arguments(op: Any) -> list[tuple[int, str, Any]]:
    """The position, name and usual value of each argument that may choose the op's kernel."""
    found = []
    for position, declared in enumerate(op._schema.arguments):
        name, kind = declared.name, str(declared.real_type)
        is_plain = not re.search(r"Tensor|number|ScalarType|MemoryFormat|Generator", kind)
        if is_plain and (op.namespace != "aten" or not _TELLS_NOTHING.search(name)):
            usual = 1 if name in _ARE_ONE_BY_DEFAULT else False if "bool" in kind else 0
            found.append((position, name, declared.default_value or usual))
    return found


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        texts = [*map(_text, value)]
        return "" if "" in texts else ",".join(texts[:1] if len({*texts}) == 1 else texts[:8])
    return re.sub(r"[^\w.-]+", "_", str(value))[:40] if isinstance(value, int | str) else ""


def _switches(name: str, launch: Launch) -> Iterator[tuple[str, str]]:
    """Yield torch's global switches that concern this call and are not at their defaults."""
    cudnn, dtypes = torch.backends.cudnn, launch.dtypes or ()
    if "convolution" in name:
        # This setting exists from 2.9.
        precision = getattr(getattr(cudnn, "conv", None), "fp32_precision", None)
        allows_tf32 = cudnn.allow_tf32 if precision is None else precision == "tf32"
        yield from [("allow_tf32", "False")] * ("fp32" in dtypes and not allows_tf32)
        yield from [("cudnn", "False")] * (not cudnn.enabled)
        yield from [("benchmark", "True")] * cudnn.benchmark
        yield from [("deterministic", "True")] * cudnn.deterministic
    if _HAS_TWO_ALGORITHMS.search(name) and torch.are_deterministic_algorithms_enabled():
        yield "deterministic", "True"
    for dtype in {"bf16", "fp16"}.intersection(dtypes) if launch.is_matmul else ():
        if not getattr(torch.backends.cuda.matmul, f"allow_{dtype}_reduced_precision_reduction"):
            yield "reduced_precision", "False"


def waits_for_data(op: Any, tensors: Sequence[Any]) -> bool:
    """Whether the host must read a value before it can go on, as for the size of a result."""
    if getattr(op, "_opname", None) == "index":
        return any(getattr(x, "dtype", None) == torch.bool for x in tensors[1:])
    tags = getattr(op, "tags", ())
    return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags


def layout_of(shape: Sequence[int], strides: Sequence[int]) -> str:
    moving = [(at, stride) for at, stride in enumerate(strides) if shape[at] > 1 and stride]
    if not moving or moving[-1][1] == 1:
        return ""
    if not (adjacent := [at for at, stride in moving if stride == 1]):
        return "strided"
    return "channels_last" if adjacent == [1] and len(shape) > 3 else "transposed"


def is_unaligned(
    shape: Sequence[int], strides: Sequence[int], offset: int, width: int, by_rows: bool
) -> bool:
    """Whether a large tensor, or with `by_rows` any of its rows, starts off a vector's boundary."""
    steps = [x for size, x in zip(shape, strides, strict=True) if by_rows and size > 1 and x > 1]
    is_large = math.prod(shape) * width > 64 * VECTOR_BYTES
    return is_large and any(x * width % VECTOR_BYTES for x in (offset, *steps))
