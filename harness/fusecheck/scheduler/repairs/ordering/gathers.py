"""What keeps Inductor's async tensor-parallel pass from fusing an all-gather with its matmuls."""

from collections.abc import Iterator

import torch
from torch._inductor.fx_passes.micro_pipeline_tp import _find_consumer_matmuls
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten
_MATMULS = (aten.mm.default, aten._scaled_mm.default)
SAME_ORDER = (
    *(aten.reshape.default, aten.view.default, aten._unsafe_view.default, aten.alias.default),
    *(aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
)


def is_gathered(node: Node) -> bool:
    """Whether `node` waits for an all-gather that nothing else uses."""
    collectives = torch.ops._c10d_functional
    if node.target is not collectives.wait_tensor.default:
        return False
    gather = node.all_input_nodes[0]
    return gather.target is collectives.all_gather_into_tensor.default and len(gather.users) == 1


def matmuls_of(gathered: Node) -> list[Node]:
    """The matmuls whose left operand is all of `gathered`, with its rows in the same order."""
    value = gathered.meta.get("val")
    if value is None or value.dim() < 2:
        return []
    return [
        user
        for view in _views(gathered)
        for user in view.users
        if user.target in _MATMULS
        and user.args[0] is view
        and "val" in view.meta
        and statically_known_true(view.meta["val"].shape[-1] == value.shape[-1])
    ]


def hidden_matmuls(gathered: Node) -> list[Node]:
    """The matmuls of `gathered` that Inductor's pass does not find."""
    found = {node for matmul in _find_consumer_matmuls(gathered) for node in matmul.nodes}
    return [matmul for matmul in matmuls_of(gathered) if matmul not in found]


def _views(node: Node) -> Iterator[Node]:
    yield node
    for user in node.users:
        if user.target in SAME_ORDER:
            yield from _views(user)
