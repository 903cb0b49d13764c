"""Ops that `torch.nn` calls only on a GPU, and that torch cannot run on fake tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...common.patches import Patches, returns
from ..overrides import overridden

aten = torch.ops.aten
_CUDNN_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}


def call_cudnn_rnn_directly(patches: Patches) -> None:
    """On their way to cuDNN's op, recurrent layers ask the driver how to lay out their weights."""
    patches.replace(torch.nn.RNNBase, "flatten_parameters", returns(None))
    kernels = {
        f"aten::{name}.{form}": partial(_recurrent, getattr(getattr(aten, name), form), mode)
        for name, mode in _CUDNN_MODES.items()
        for form in ("input", "data")
    }
    for key in ("AutogradCUDA", "CUDA"):
        patches.enter_context(overridden(key, kernels))


def _recurrent(op: Any, mode: int, *args: Any) -> Any:
    if not torch.backends.cudnn.enabled:
        return op.decompose(*args)
    given = dict(zip((x.name for x in op._schema.arguments), args, strict=True))
    weights, layers, is_lstm = given["params"], given["num_layers"], mode == _CUDNN_MODES["lstm"]
    h, c = given["hx"] if is_lstm else (given["hx"], None)
    width = (h if c is None else c).shape[2]
    output, h, c, *_ = aten._cudnn_rnn(
        *(args[0], weights, len(weights) // len(h), h.new_empty(0), h, c, mode),
        *(width, 0 if h.shape[2] == width else h.shape[2], layers, given.get("batch_first", False)),
        *(given["dropout"], given["train"], given["bidirectional"]),
        given["batch_sizes"].tolist() if "batch_sizes" in given else [],
        None,
    )
    return (output, h, c) if is_lstm else (output, h)


def _per_channel(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))


def _statistics(x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return _per_channel(x), _per_channel(x)


def _like_first(x: Tensor, *args: Any) -> Tensor:
    return torch.empty_like(x)


def _batch_norm_sums(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor | None, ...]:
    like = mean, mean, *[mean if weight is None else weight] * 2
    masks = wanted[0], *wanted
    return tuple(torch.empty_like(y) if mask else None for y, mask in zip(like, masks, strict=True))


def _rnn_gradients(
    x: Tensor, weights: Sequence[Tensor], _: int, flat: Tensor, h: Tensor, c: Tensor | None, *a: Any
) -> tuple[Any, ...]:
    states = (None if y is None else torch.empty_like(y) for y in (x, h, c))
    return *states, [*map(torch.empty_like, weights)]


def _gru_cell(gates: Tensor, hidden_gates: Tensor, h: Tensor, *biases: Any) -> tuple[Tensor, ...]:
    return h.new_empty(h.shape), h.new_empty(len(h), 5 * h.shape[1])


def _gru_cell_gradients(grad: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Any, ...]:
    batch, width = grad.shape
    gates = (grad.new_empty(batch, 3 * width) for _ in range(2))
    biases = (grad.new_empty(3 * width) if has_bias else None for _ in range(2))
    return *gates, grad.new_empty(batch, width), *biases


def _ctc_loss(scores: Tensor, targets: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    """The host's kernel would index with invented targets and lengths."""
    length, batch, _ = scores.shape
    return scores.new_empty(batch), scores.new_empty(batch, length, 2 * targets.shape[-1] + 1)


def _grid_sample(x: Tensor, grid: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:2], *grid.shape[1:3])


SHAPES: dict[Any, Callable[..., Any]] = {
    aten.batch_norm_stats: _statistics,
    aten.batch_norm_gather_stats: _statistics,
    aten.batch_norm_gather_stats_with_counts: _statistics,
    aten.batch_norm_elemt: _like_first,
    aten.batch_norm_backward_reduce: _batch_norm_sums,
    aten.batch_norm_backward_elemt: lambda grad, x, *args: torch.empty_like(x),
    aten._cudnn_rnn_backward: _rnn_gradients,
    aten._thnn_fused_gru_cell: _gru_cell,
    aten._thnn_fused_gru_cell_backward: _gru_cell_gradients,
    aten.fractional_max_pool3d_backward: lambda grad, x, *args: torch.empty_like(x),
    aten._ctc_loss: _ctc_loss,
    aten._ctc_loss_backward: lambda grad, scores, *args: torch.empty_like(scores),
    aten._use_cudnn_ctc_loss: lambda *args: False,
    aten.cudnn_grid_sampler: _grid_sample,
    aten.cudnn_grid_sampler_backward: lambda x, grid, grad: (_like_first(x), _like_first(grid)),
    aten.cudnn_affine_grid_generator: lambda theta, n, c, h, w: theta.new_empty(n, h, w, 2),
    aten.cudnn_affine_grid_generator_backward: lambda grad, n, *args: grad.new_empty(n, 2, 3),
}
if hasattr(aten, "_use_miopen_ctc_loss"):
    SHAPES[aten._use_miopen_ctc_loss] = lambda *args: False
