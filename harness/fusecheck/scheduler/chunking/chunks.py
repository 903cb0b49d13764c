"""A region's nodes, computed for one chunk of rows after another."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from ..fx import is_pointwise
from .builder import Builder
from .ops import ADD_PRODUCT, ARANGE, PICK
from .region import PROJECTIONS, SAME_ELEMENTS, Refused, Region, are_equal, shape_of
from .shortcuts import picked, row_sums

aten, prims, collectives = torch.ops.aten, torch.ops.prims, torch.ops._c10d_functional
EXCHANGES = collectives.all_reduce.default, collectives.wait_tensor.default
_REDUCTIONS = aten.amax.default, aten.amin.default, aten.sum.dim_IntList, aten.mean.dim
_SUMS = aten.sum.default, aten.sum.dim_IntList, aten.mean.default
_LOOKUPS = aten.gather.default, aten.scatter.value, aten.scatter.src, aten.scatter_add.default
_ROWS_OF_A_TILE = 8


class Chunks:
    """Builds a region's nodes in chunks, as matrices with a row for each token. Raises Refused.

    All chunks have one size, which a dynamic token count needs. Rows past the end repeat the first
    token, and are left out of every sum.
    """

    def __init__(self, region: Region, build: Builder, count: int) -> None:
        self._region, self._build = region, build
        head = region.head
        self._options = {"device": head.meta["val"].device, "requires_grad": False}
        if isinstance(region.tokens, int):
            self._tokens: Any = region.tokens
            self._size: Any = math.ceil(region.tokens / count / _ROWS_OF_A_TILE) * _ROWS_OF_A_TILE
        else:  # torch would guard a size that might be 0 or 1.
            self._tokens = build(aten.sym_size.int, head.args[-2], 0)
            self._size = build(operator.add, build(operator.floordiv, self._tokens, count), 2)
        self._whole: dict[Node, Node] = {}
        self._totals: dict[Node, Node] = {}
        self._parts: dict[Node, list[Node]] = {}
        self._results: list[Node] = []
        self._rows: dict[Node, Node] = {}
        for number in range(count):
            self._add_chunk(number)

    def replacements(self) -> dict[Node, Node]:
        """For each result of the region, the node that has its value from the chunks."""
        build, region = self._build, self._region
        whole = {x: build.cast(total, x.meta["val"].dtype) for x, total in self._totals.items()}
        # The forward must end after the gradients, or the partitioner may keep a chunk for them.
        rows = (x for x in self._results if x not in self._totals.values())
        last = build.flag_from([*rows, *whole.values()])
        for node, parts in self._parts.items():
            build.origin = node
            whole[node] = build(aten.cat.default, parts)
            if not are_equal(shape_of(whole[node])[0], region.tokens):
                whole[node] = build(aten.index.Tensor, whole[node], [self._count(self._tokens)])
        return {node: self._finished(node, value, last) for node, value in whole.items()}

    def _finished(self, node: Node, value: Node, last: Node | None) -> Node:
        build, tangent = self._build, self._region.tangent
        build.origin = node
        value = build.reshape(value, shape_of(node))
        if node not in self._region.backward:
            return build.after(value, last)
        value = build.cast(build(aten.mul.Tensor, value, tangent), node.meta["val"].dtype)
        value.meta["partitioner_tag"] = "is_backward"
        return value

    def _count(self, length: Any) -> Node:
        return self._build(
            prims.iota.default, length, start=0, step=1, dtype=torch.int64, **self._options
        )

    def _add_chunk(self, number: int) -> None:
        build, region = self._build, self._region
        build.origin = region.head
        size = self._size
        start = number * size if isinstance(size, int) else build(operator.mul, size, number)
        # Without this order, Inductor could fuse the chunks' kernels and so hold them all at once.
        places = build(ARANGE, start, size, build.flag_from(self._results) or region.head.args[-1])
        is_token = build(aten.lt.Scalar, places, self._tokens)
        self._is_token = build(aten.unsqueeze.default, is_token, 1)
        self._places = build(aten.mul.Tensor, places, is_token)
        states = self._rows_of_input(region.head.args[-2])
        bias = [self._operand(x, region.head) for x in region.head.args[:-2]]
        logits = build(
            region.head.target, *bias, states, region.head.args[-1], **region.head.kwargs
        )
        self._logits, self._rows = logits, {region.head: logits, region.head.args[-2]: states}
        self._results = [self._leave(node) for node in region.exits]
        self._pick_first()
        for node, rows in self._rows.items():
            if node in region.exits or (node in region.following and not region.is_wide(node)):
                self._parts.setdefault(node, []).append(rows)

    def _pick_first(self) -> None:
        """Pick the labels' logits first, so that the gradient can then overwrite the logits."""
        picks = [x for x in self._logits.users if x.target is PICK]
        others = [x for x in self._logits.users if x not in picks]
        later = self._build.after(self._logits, self._build.flag_from(picks))
        for user in others:
            user.replace_input_with(self._logits, later)

    def _leave(self, node: Node) -> Node:
        """Compute an exit for this chunk.

        A sum over tokens grows, and any other result gains rows.
        """
        if node.target is aten.mm.default and (factors := self._factors_over_tokens(node)):
            self._build.origin = node
            self._totals[node] = self._build(ADD_PRODUCT, self._totals.get(node), *factors)
        elif node.target in _SUMS and (dims := self._dims_over_tokens(node)):
            build, terms = self._build, self._only_tokens(self._rows_of(node.args[0]))
            build.origin = node
            total = build(aten.sum.dim_IntList, terms, dims, dtype=torch.float32)
            if node.target is aten.mean.default:
                total = build(
                    aten.div.Tensor, build(aten.div.Tensor, total, self._tokens), self._region.words
                )
            so_far = self._totals.get(node)
            self._totals[node] = build(aten.add.Tensor, so_far, total) if so_far else total
        else:
            return self._rows_of(node)
        if node.meta["val"].dtype not in (torch.float32, torch.bfloat16):
            raise Refused(f"{node} is not summed in float32")
        if node in self._region.backward:
            self._region.check_linear(node)
        return self._totals[node]

    def _factors_over_tokens(self, node: Node) -> tuple[Node, Node] | None:
        """This chunk's factors of the weight's gradient, or None if `node` is another matmul."""
        left, right = node.args
        if left in self._region.wide and left.target is not aten.permute.default:
            return None
        if left.target is not aten.permute.default or [*left.args[1]] != [1, 0]:
            raise Refused(f"{node} does not sum over tokens")
        sides = [(x, self._rows_of(x)) for x in (left.args[0], right)]
        if not all(are_equal(shape_of(x)[0], self._region.tokens) for x, _ in sides):
            raise Refused(f"{node} does not sum over tokens")
        narrow = min(sides, key=lambda side: side[0] in self._region.wide)[1]
        first, second = (self._only_tokens(x) if x is narrow else x for _, x in sides)
        return self._build(aten.permute.default, first, [1, 0]), second

    def _dims_over_tokens(self, node: Node) -> list[int]:
        rank = len(shape_of(node.args[0]))
        dims = {x % rank for x in (*node.args, None)[1] or range(rank)}
        return [0, 1][: 1 + (rank - 1 in dims)] if dims >= {*range(rank - 1)} else []

    def _only_tokens(self, rows: Node) -> Node:
        value = rows.meta["val"]
        zero = self._build(aten.full.default, [], 0, dtype=value.dtype, device=value.device)
        return self._build(aten.where.self, self._is_token, rows, zero)

    def _rows_of(self, node: Node) -> Node:
        if node not in self._rows:
            region = self._region
            if node in region.following or self._would_be_large(node):
                if node in region.backward:
                    region.check_linear(node)
                self._rows[node] = self._computed(node)
            elif region.is_wide(node) and not _is_stored(node):
                raise Refused(f"{node} would be stored whole, which stock may not do")
            else:
                self._rows[node] = self._rows_of_input(node)
        return self._rows[node]

    def _would_be_large(self, node: Node) -> bool:
        """Whether `node` is, or is reduced from, a logits-sized tensor such as a one-hot."""
        if node.target in _REDUCTIONS:
            return self._is_along_rows(node.args[0], (*node.args, None)[1])
        is_known = node.target in (
            aten.full.default,
            aten.expand.default,
            *SAME_ELEMENTS,
            *_LOOKUPS,
        )
        return (is_known or is_pointwise(node)) and self._region.is_wide(node)

    def _rows_of_input(self, node: Node, shape: Sequence[Any] | None = None) -> Node:
        build, whole = self._build, self._with_unit_tangent(node)
        if shape:
            whole = build(aten.expand.default, whole, build.sizes(shape))
        matrix = build(aten.reshape.default, whole, [self._tokens, self._region.width_of(whole)])
        return build(aten._unsafe_index.Tensor, matrix, [self._places])

    def _with_unit_tangent(self, node: Node) -> Node:
        """The whole value of a node that needs no logits, with the loss's gradient taken as 1."""
        region, build = self._region, self._build
        if node in region.following:
            raise Refused(f"a chunk needs {node}, which needs all chunks")
        if node in region.backward and node not in self._whole:
            if node == region.tangent:
                like = node.meta["val"]
                self._whole[node] = build(
                    aten.full.default, [], 1, dtype=like.dtype, device=like.device
                )
            else:
                region.check_linear(node)
                args, kwargs = map_arg((node.args, node.kwargs), self._with_unit_tangent)
                self._whole[node] = build(node.target, *args, **kwargs)
        return self._whole.get(node, node)

    def _operand(self, node: Node, user: Node) -> Node:
        """This chunk's part of `node`, which is broadcast to the shape of `user`."""
        if not isinstance(node.meta.get("val"), torch.Tensor):
            return self._with_unit_tangent(node)
        shape, wanted = shape_of(node), shape_of(user)
        shape = [1] * (len(wanted) - len(shape)) + [*shape]
        leading = len(wanted) - (self._region.width_of(user) > 1)
        if all(map(are_equal, shape[:leading], wanted)):
            return self._rows_of(node)
        if all(are_equal(size, 1) for size in shape[:leading]):
            whole = self._with_unit_tangent(node)
            return self._build(aten.reshape.default, whole, [-1]) if shape_of(node) else whole
        return self._rows_of_input(node, [*wanted[:leading], *shape[leading:]])

    def _computed(self, node: Node) -> Node:
        target, width, region = node.target, self._region.width_of(node), self._region
        args: list[Any] = [*node.args]
        kwargs = dict(node.kwargs)
        if target in SAME_ELEMENTS and region.width_of(args[0]) == width:
            return self._rows_of(args[0])
        if target is aten.full.default:
            args = [[self._size, width], map_arg(args[1], self._with_unit_tangent)]
        elif target is aten.expand.default:
            args = [self._operand(args[0], node), [self._size, width]]
        elif is_pointwise(node):
            args, kwargs = map_arg((args, kwargs), lambda x: self._operand(x, node))
        elif target in EXCHANGES and width == 1:
            args[0] = self._rows_of(args[0])
        elif target in _REDUCTIONS and self._is_along_rows(args[0], (*args, None)[1]):
            args = [self._rows_of(args[0]), [1], True]
            self._build.origin = node
            is_gradient = target is aten.sum.dim_IntList and node in region.backward
            if is_gradient and not kwargs and (known := row_sums(self._build, args[0])):
                return known
        elif target in _LOOKUPS and self._is_along_rows(args[0], [args[1]]):
            tensors = [shape_of(x)[:-1] for x in node.all_input_nodes]
            if not all(all(map(are_equal, x, tensors[0])) for x in tensors):
                raise Refused(f"{node} looks at only some rows")
            args = [*map_arg(args, self._rows_of)]
            args[1] = 1
            if target is aten.gather.default and node.args[2] not in region.following:
                self._build.origin = node
                return picked(self._build, args[0], args[2], self._logits)
        elif target in PROJECTIONS[:1] and self._is_along_rows(args[0], [1]):
            args = [self._rows_of(args[0]), self._with_unit_tangent(args[1])]
        else:
            raise Refused(f"{node} cannot be computed in chunks")
        self._build.origin = node
        return self._build(target, *args, **kwargs)

    def _is_along_rows(self, source: Node, dims: Sequence[int] | None) -> bool:
        last = len(shape_of(source)) - 1
        return self._region.is_wide(source) and [*(dims or ())] in ([-1], [last])


def _is_stored(node: Node) -> bool:
    """Whether it is the result of a matmul, or a view of one or of an input."""
    if getattr(node.target, "is_view", False):
        return _is_stored(node.args[0])
    return node.op != "call_function" or node.target in PROJECTIONS
