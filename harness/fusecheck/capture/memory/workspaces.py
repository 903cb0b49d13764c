"""The memory that a library takes for itself while it works. docs/steps.md has the method."""

import math

import torch

from ...outputcode.walk import item_size
from ...plan.launch import Launch, Operand

_MIB = 1 << 20
_FEW_INDICES = 3072
"""Up to so many, an embedding's backward needs no sort and no partial sums."""


def kept_by_cublas() -> int:
    """For each thread and stream that has run a matmul."""
    major, _ = torch.cuda.get_device_capability()
    return 32 * _MIB if major >= 9 else 8 * _MIB + (128 << 10)


def taken_by(launch: Launch) -> int:
    op, operands = launch.ops[0], launch.operands
    if launch.is_kernel or launch.kind == "triton" or len(operands) < 2:
        return 0
    if launch.is_matmul:  # cuBLAS needs one adjacent dimension, so torch copies the others.
        return sum(_bytes(x) for x in operands if x.layout == "strided")
    if op.startswith("_scaled_dot_product") and op.endswith("backward") and len(operands) > 3:
        return _attention_backward(*operands[1:4])
    if op == "convolution" or (op == "convolution_backward" and len(operands) > 2):
        return _convolution(launch)
    if (
        op == "embedding_dense_backward"
        and (indices := math.prod(operands[1].shape)) > _FEW_INDICES
    ):
        rows = min(indices, int(launch.arguments.get("num_weights", indices)))
        return 4 * rows * operands[0].shape[-1]
    return 0


def _attention_backward(queries: Operand, keys: Operand, values: Operand) -> int:
    """The queries' gradient is summed in float32. Shared keys get one for each head at first."""
    sharing = queries.shape[1] // max(1, keys.shape[1])
    copies = sharing * (_bytes(keys) + _bytes(values)) if sharing > 1 else 0
    return 4 * math.prod(queries.shape) + copies


def _convolution(launch: Launch) -> int:
    """Tensor cores work on channels that come last, so cuDNN transposes all that does not."""
    images, weights = launch.operands[launch.ops[0] != "convolution" :][:2]
    is_plain = "allow_tf32" in launch.arguments or weights.shape[1:2] == [1]
    if is_plain or "channels_last" in (images.layout, weights.layout):
        return 0
    return launch.bytes if launch.ops[0] == "convolution" else sum(map(_bytes, launch.operands[:3]))


def _bytes(operand: Operand) -> int:
    return math.prod(operand.shape) * item_size(operand.dtype)
