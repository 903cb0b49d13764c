"""What a kernel is, by the name that a profiler gives it."""

import re

from ..plan.price import collectives
from ..plan.price.launches import (
    ATTENTION,
    COMMUNICATION,
    CONVOLUTIONS,
    COPIES,
    EAGER,
    GENERATED,
    MATMULS,
)

_BY_NAME = {
    GENERATED: re.compile(r"^triton_(?!tem)"),
    COMMUNICATION: re.compile(r"^nccl|cross_device_reduce|multimem|symm_mem"),
    COPIES: re.compile(r"^Memcpy (HtoD|DtoH)"),
    ATTENTION: re.compile(r"sdpa|flash|fmha|attention|cudnn::fusion"),
    CONVOLUTIONS: re.compile(r"fprop|[dw]grad|conv(?!ert)|n(chw|hwc)(To|Add)"),
    MATMULS: re.compile(r"gemm|gemv|nvjet|cublas|cutlass|^triton_tem", re.IGNORECASE),
}
_BY_OP = {
    ATTENTION: re.compile(r"aten::_(scaled_dot_product|\w+_attention)"),
    CONVOLUTIONS: re.compile(r"aten::convolution"),
    MATMULS: re.compile(r"aten::(_\w+_|b|add|baddb)?mm$"),
}
_KINDS = {"poi": "pointwise", "red": "reduction", "per": "reduction", "tem": "template"}
HELPS = re.compile(
    r"^Memset|splitK|n(chw|hwc)(To|Add)|cudnn::fusion|_combine_|_dot_do_o|convert_dq"
)
"""The kernels that a library launches before or after its main one."""
FOLLOWS = re.compile(r"splitK|nhwcToNchw|_combine_|convert_dq")


def part_of(name: str, ops: list[str]) -> str:
    by_name = next((part for part, pattern in _BY_NAME.items() if pattern.search(name)), EAGER)
    if by_name in (GENERATED, COMMUNICATION, COPIES):
        return by_name
    by_op = (part for part, pattern in _BY_OP.items() if any(map(pattern.match, ops)))
    return next(by_op, by_name)


def kind_of(name: str, part: str) -> str:
    """The kind of a kernel, as a Plan names it."""
    if name.startswith("triton_"):
        return _KINDS.get(name[7:10], "combo")
    return {GENERATED: "reduction", COMMUNICATION: "collective", COPIES: "copy"}.get(part, "eager")


def is_op(name: str) -> bool:
    """The profiler also names regions, such as autograd's nodes."""
    return "::" in name and "autograd::" not in name


def op_of(name: str, part: str, ops: list[str]) -> str:
    """The innermost op of torch's around its launch, or else its own name without arguments."""
    if part == COMMUNICATION:
        return collectives.kind_of(name)
    if part == COPIES:
        return "to_gpu" if "HtoD" in name else "to_host"
    if not name.startswith("triton_") and (own := [*filter(is_op, ops)]):
        return own[-1].rpartition("::")[2]
    function = re.split(r"[<(]", name.replace("(anonymous namespace)::", ""))[0]
    return function.rpartition("::")[2].removeprefix("void ").strip() or "kernel"
