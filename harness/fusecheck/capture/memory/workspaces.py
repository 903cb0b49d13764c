"""The memory that a library takes for itself while it works. docs/steps.md has the method."""

import math

import torch

from ...outputcode.walk import item_size
from ...plan.launch import Launch, Operand
from ..arguments import VECTOR_BYTES

_MIB = 1 << 20
_THREADS, _TALL = 128, 1024
"""The threads of a block that sums columns, and the height from which blocks share a column."""
_FEW_INDICES = 3072
"""Up to this many indices, an embedding's backward needs no sort and no partial sums."""
_NEED_ROWS = dict.fromkeys(("native_layer_norm", "native_layer_norm_backward", "_softmax"), 0)
_NEED_ROWS |= {"_log_softmax": 0, "_softmax_backward_data": 1, "logsumexp": 1, "mse_loss": 1}
_NEED_ROWS |= {"binary_cross_entropy_with_logits": 2}
"""These ops copy an operand that is not contiguous, and make this many temporaries of its size."""


def kept_by_cublas() -> int:
    """The bytes that cuBLAS keeps for each thread and stream that has run a matmul."""
    major, _ = torch.cuda.get_device_capability()
    return 32 * _MIB if major >= 9 else 8 * _MIB + (128 << 10)


def taken_by(launch: Launch) -> int:
    op, operands = launch.ops[0], launch.operands
    is_custom = launch.name and not launch.name.startswith(("extern_kernels", "torch.ops.aten"))
    if is_custom or launch.kind == "triton" or not operands:
        return 0
    if launch.is_matmul:  # cuBLAS needs one adjacent dimension, so torch copies the others.
        return sum(_bytes(x) for x in operands if x.layout == "strided")
    if op in ("sum", "mean") and not operands[0].layout:
        return _column_sums(operands[0].shape, launch.arguments.get("dim", ""))
    if op in _NEED_ROWS:
        return sum(_bytes(x) for x in operands if x.layout) + _NEED_ROWS[op] * _bytes(operands[0])
    if op.startswith("_scaled_dot_product") and op.endswith("backward") and len(operands) > 3:
        return _attention_backward(*operands[1:4])
    if op in ("convolution", "convolution_backward") and len(operands) > 1 + (op != "convolution"):
        return _convolution(launch)
    if op == "embedding_dense_backward" and len(operands) > 1:
        indices = math.prod(operands[1].shape)
        rows = min(indices, int(launch.arguments.get("num_weights", indices))) + indices // 10
        return 4 * rows * operands[0].shape[-1] if indices > _FEW_INDICES else 0
    return 0


def _column_sums(shape: list[int], dims: str) -> int:
    """The scratch of a sum down columns, as for a bias's gradient. Blocks share a tall column."""
    leading = dims.count(",") + 1
    if dims != ",".join(map(str, range(leading))) or leading >= len(shape):
        return 0
    rows, columns = math.prod(shape[:leading]), math.prod(shape[leading:])
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    resident = gpu.multi_processor_count * gpu.max_threads_per_multi_processor // _THREADS
    across = math.ceil(columns / _THREADS)
    if rows < _TALL or not 0 < across <= resident:
        return 0
    sharing = max(min(math.ceil(resident / across), math.ceil(rows / 64)), math.ceil(rows / _TALL))
    return 4 * columns * sharing * _THREADS if sharing > 1 else 0


def _attention_backward(queries: Operand, keys: Operand, values: Operand) -> int:
    """The scratch for the queries' float32 gradient, and for each head's of any shared keys."""
    sharing = queries.shape[1] // max(1, keys.shape[1])
    copies = sharing * (_bytes(keys) + _bytes(values)) if sharing > 1 else 0
    return 4 * math.prod(queries.shape) + copies


def _convolution(launch: Launch) -> int:
    """The bytes that cuDNN copies, since tensor cores need channels last and in whole vectors."""
    is_forward = launch.ops[0] == "convolution"
    images, weights = launch.operands[not is_forward :][:2]
    is_matmul = set(weights.shape[2:]) == {1} and "stride" not in launch.arguments
    if "allow_tf32" in launch.arguments or weights.shape[1:2] == [1] or is_matmul:
        return 0
    channels, vector = max(1, images.shape[1]), VECTOR_BYTES // item_size(images.dtype)
    padded = _bytes(images) * (channels + -channels % vector) // channels
    if "channels_last" in (images.layout, weights.layout):
        return padded if channels % vector else 0
    whole = launch.bytes if is_forward else sum(map(_bytes, launch.operands[:3]))
    return whole - _bytes(images) + padded


def _bytes(operand: Operand) -> int:
    return math.prod(operand.shape) * item_size(operand.dtype)
