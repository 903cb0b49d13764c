"""Results of a chunk that need no pass over its rows."""

from typing import Any

import torch
from torch.fx import Node, map_arg

from ..fx import is_pointwise
from .builder import Builder
from .ops import PICK
from .region import are_equal, is_zero, shape_of

aten = torch.ops.aten


def _is_same_along_rows(value: object) -> bool:
    is_tensor = isinstance(value, Node) and isinstance(value.meta["val"], torch.Tensor)
    return not is_tensor or are_equal([1, *shape_of(value)][-1], 1)


def picked(build: Builder, rows: Node, index: Node, logits: Node) -> Node:
    """`rows.gather(1, index)`, computed from the logits at the same places."""
    if rows is logits:
        return build(PICK, rows, index)
    if is_pointwise(rows):

        def operand(node: Node) -> Node:
            return node if _is_same_along_rows(node) else picked(build, node, index, logits)

        return build(rows.target, *map_arg(rows.args, operand), **map_arg(rows.kwargs, operand))
    if len(shape_of(rows)) == 1:  # This tensor has one weight for each word of the vocabulary.
        return build(aten.index.Tensor, rows, [index])
    return build(aten.gather.default, rows, 1, index)


def row_sums(build: Builder, rows: Node) -> Node | None:
    """The row sums of float32 one-hots and constants, as in a loss's gradient, or else None."""
    if rows.meta["val"].dtype != torch.float32 or _is_same_along_rows(rows) or rows.kwargs:
        return None
    arguments: list[Any] = [*rows.args, None]
    first, second, *rest = arguments
    if rows.target is aten.expand.default and _is_same_along_rows(first):
        column = build(aten.expand.default, first, [second[0], 1])
        return build(aten.mul.Tensor, column, shape_of(rows)[-1])
    if rows.target in (aten.scatter.value, aten.scatter.src, aten.scatter_add.default):
        index, value = rest[:2]
        if not (is_zero(first) and _is_same_along_rows(index) and _is_same_along_rows(value)):
            return None
        ones = build(aten.full.default, [first.args[0][0], 1], 1, **first.kwargs)
        return build(aten.mul.Tensor, ones, value)
    if rows.target is aten.mul.Tensor and _is_same_along_rows(second):
        sums = row_sums(build, first)
        return sums and build(aten.mul.Tensor, sums, second)
    if rows.target is aten.add.Tensor and isinstance(second, Node):
        terms = [row_sums(build, term) for term in (first, second)]
        return build(aten.add.Tensor, *terms) if all(terms) else None
    return None
