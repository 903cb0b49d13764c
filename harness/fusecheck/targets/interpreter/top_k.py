"""A top k on the CPU that breaks ties as a GPU does."""

import torch
from torch import Tensor

from ...scheduler.lowerings.top_k_order import PLACES, sorted_as_by_aten


def top_k(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    rows = x.movedim(dim, -1)
    values, positions = (y[..., :k] for y in rows.sort(descending=largest, stable=True))
    is_new = (values != values.roll(1, -1)) & ~(values.isnan() & values.roll(1, -1).isnan())
    ranks = is_new.cumsum(-1)
    gathered = (positions + rows.shape[-1] * (ranks == ranks[..., -1:])).argsort(-1)
    items = torch.stack([ranks.gather(-1, gathered), positions.gather(-1, gathered)])
    if sorted and k <= PLACES:
        items = torch.stack(sorted_as_by_aten(items.unbind(-1), _in_order), -1)
    positions = positions if sorted and k > PLACES else items[1]
    values, positions = (y.movedim(-1, dim) for y in (rows.gather(-1, positions), positions))
    return values.contiguous(), positions.contiguous()


def _in_order(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    is_better = first[0] < second[0]
    return torch.where(is_better, first, second), torch.where(is_better, second, first)
