"""Reductions and scans over whole blocks. The interpreter's own take one element at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle


def reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any) -> Any:
    """Combines halves, as the threads of a GPU do. A block's sides are powers of two."""
    tensors = _several(input)
    arrays = [tensor.handle.data for tensor in tensors]
    axis, shape = getattr(axis, "value", axis), list(arrays[0].shape)
    if axis is None:
        arrays, shape, axis = [array.reshape(-1) for array in arrays], [1] * len(shape), 0
        left = []
    else:
        shape[axis] = 1
        left = [size for at, size in enumerate(shape) if at != axis % len(shape)]
    while arrays[0].shape[axis] > 1:
        first, second = zip(*(np.split(array, 2, axis) for array in arrays), strict=True)
        arrays = _combine(combine_fn, first, second, tensors)
    shape = shape if keep_dims else left
    return _results(input, [_tensor(a, t, shape) for a, t in zip(arrays, tensors, strict=True)])


def scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any) -> Any:
    """Each round combines every element with the one twice as far back as in the last."""
    tensors, axis = _several(input), getattr(axis, "value", axis)
    copies = [np.array(tensor.handle.data) for tensor in tensors]
    lines = [np.moveaxis(copy, axis, 0)[:: -1 if reverse else 1] for copy in copies]
    length, distance = len(lines[0]), 1
    while distance < length:
        earlier = [np.roll(line, distance, 0) for line in lines]
        for line, new in zip(lines, _combine(combine_fn, earlier, lines, tensors), strict=True):
            line[distance:] = new[distance:]
        distance *= 2
    return _results(input, [_tensor(a, t, a.shape) for a, t in zip(copies, tensors, strict=True)])


def _combine(
    combine_fn: Any, first: Sequence[Any], second: Sequence[Any], like: Sequence[Any]
) -> list[Any]:
    pairs = zip([*first, *second], [*like, *like], strict=True)
    combined = combine_fn(*(_tensor(array, tensor, array.shape) for array, tensor in pairs))
    return [tensor.handle.data for tensor in _several(combined)]


def _tensor(array: np.ndarray, like: Any, shape: Sequence[int]) -> Any:
    handle = TensorHandle(array.reshape(shape or [1]), like.dtype)
    return tl.tensor(handle, tl.block_type(like.dtype, list(shape)) if shape else like.dtype)


def _several(value: Any) -> list[Any]:
    return [value] if isinstance(value, tl.tensor) else list(value)


def _results(input: Any, tensors: list[Any]) -> Any:
    return tensors[0] if isinstance(input, tl.tensor) else tuple(tensors)
