"""Async TP misses an all-gather that reaches its matmuls through a view, as at batch 1.

Defect: with `_micro_pipeline_tp`, a batch of one sequence has none of its all-gathers overlapped.
Nor has any program that reshapes what it gathered.

Cause: the pass knows a gather along dimension 0, and one followed by `chunk` and `cat`. For a batch
of one, `all_gather_tensor` spells the latter as a view, which hides the matmul.

Fix: let async tensor parallelism fuse an all-gather with matmuls that it reaches through views.

Safe because: a gather along dimension 0 joins the ranks' elements end to end, so gathering the
shard's rows as a matrix gives the same elements in the same order. Every user keeps its shape. The
fusion is then stock's own, under stock's conditions.

Limit: what the overlap gains was not timed, which takes several GPUs.
"""

import math
import warnings
from collections.abc import Callable

import torch
from torch.fx import Graph, Node

from ...failures import fired
from ...fx import insert_before
from .gathers import SAME_ORDER, hidden_matmuls, is_gathered, matmuls_of

aten = torch.ops.aten


def gather_matrices(stock: Callable[[Graph], None], graph: Graph) -> None:
    for gathered in [node for node in graph.nodes if is_gathered(node)]:
        if hidden_matmuls(gathered):
            _gather_as_matrix(gathered)
    with warnings.catch_warnings():  # Stock erases a matmul of matrices twice.
        warnings.filterwarnings("ignore", r"erase_node\(.* already erased")
        stock(graph)


def _gather_as_matrix(gathered: Node) -> None:
    gather, value = gathered.all_input_nodes[0], gathered.meta["val"]
    shard, *group = gather.args
    # Fixed sizes are written out. One dynamic size is left to the reshape to work out.
    shape = [size if isinstance(size, int) else -1 for size in value.shape]
    if shape[-1] == -1 or shape.count(-1) > 1 or math.prod(shape) == 0:
        return
    fired(__name__)
    matmuls = matmuls_of(gathered)
    rows = insert_before(gather, aten.reshape.default, shard, [-1, shape[-1]])
    started = insert_before(gather, gather.target, rows, *group)
    matrix = insert_before(gathered, gathered.target, started, value=started.meta["val"])
    gathered.replace_all_uses_with(insert_before(gathered, aten.reshape.default, matrix, shape))
    for matmul in matmuls:
        matmul.update_arg(0, matrix)
    for node in (gathered, gather):
        node.graph.erase_node(node)
    # Otherwise the fused op would write out the gathered tensor for views that nobody reads.
    for user in list(matrix.users):
        if user not in matmuls:
            _erase_unused_views(user)


def _erase_unused_views(view: Node) -> None:
    for user in list(view.users):
        if user.target in SAME_ORDER:
            _erase_unused_views(user)
    if not view.users:
        view.graph.erase_node(view)
