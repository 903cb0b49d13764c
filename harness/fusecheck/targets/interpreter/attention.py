"""The GPU's fused attention ops, forward and backward, in plain arithmetic."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import CannotInterpret

_FORWARD = [f"_scaled_dot_product_{kind}_attention" for kind in ("cudnn", "flash", "efficient")]
NAMES = (*_FORWARD, *(f"{name}_backward" for name in _FORWARD))


def attention(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Compute attention on the host, with the results laid out as on a GPU.

    The backward recomputes, so the saved tensors stay zero.
    """
    given = dict(zip((x.name for x in func._schema.arguments), args, strict=False)) | kwargs
    if given.get("dropout_p"):
        raise CannotInterpret("attention with dropout draws random numbers")
    if not all(_is_aligned(given[name]) for name in ("key", "value")):
        raise RuntimeError("attention on a GPU needs keys and values whose rows begin on 16 bytes")
    meta_args, meta_kwargs = tree_map_only(Tensor, lambda x: _blank(x, "meta"), (args, kwargs))
    results = tree_map_only(Tensor, lambda x: _blank(x, "cpu"), func(*meta_args, **meta_kwargs))
    for result, numbers in zip(results, _compute(given), strict=False):
        if result is not None:
            result.copy_(numbers)
    return results


def _is_aligned(tensor: Tensor) -> bool:
    outer = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    starts = tensor.storage_offset(), *(step for size, step in outer if size > 1)
    return not tensor.numel() or all(x * tensor.itemsize % 16 == 0 for x in starts)


def _blank(like: Tensor, device: str) -> Tensor:
    tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
    tensor.untyped_storage().fill_(0)
    return tensor


def _compute(given: dict[str, Any]) -> list[Tensor]:
    query, key, value = (given[name].float() for name in ("query", "key", "value"))
    group = query.shape[1] // key.shape[1]
    key, value = (x.repeat_interleave(group, 1) for x in (key, value))
    scale = query.shape[-1] ** -0.5 if given.get("scale") is None else given["scale"]
    scores = query @ key.mT * scale
    if given.get("attn_bias") is not None:
        scores = scores + given["attn_bias"]
    if given.get("is_causal"):
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device="cpu").triu(1)
        scores = scores.masked_fill(later, -torch.inf)
    weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
    incoming = given.get("grad_out", given.get("grad_out_"))
    if incoming is None:
        return [weights @ value]
    pulls = incoming.float() @ value.mT
    of_scores = weights * (pulls - (pulls * weights).sum(-1, keepdim=True))
    shared = of_scores.mT @ query * scale, weights.mT @ incoming.float()
    of_key, of_value = (x.unflatten(1, (-1, group)).sum(2) for x in shared)
    return [of_scores @ key * scale, of_key, of_value, of_scores]
