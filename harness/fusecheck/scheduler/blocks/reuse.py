"""Letting a block kernel write its results over inputs that die with it."""

from collections import Counter
from typing import Any

from torch._inductor import config
from torch._inductor.codegen.common import KernelArgs
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.codegen.wrapper import can_match_buffer_size
from torch._inductor.ir import FixedLayout
from torch._inductor.virtualized import V

from ...common.patches import Patches
from ...costs.device import WARP
from ..compat.protocols import Snode
from .kernels import Kernels
from .program import WORKSPACE
from .tiling import Tiling


def reuse_inputs(kernel: TritonKernel, tilings: list[Tiling], kernels: Kernels) -> None:
    """Let results overwrite inputs that no other tiling of the launch, nor `finish`, reads."""
    if kernels.main.program.dots:
        return  # A matmul's results are small, and other programs may still read its inputs.
    for tiling in tilings:
        others = (other for other in (*tilings, kernels.finish) if other and other is not tiling)
        shared = {x.buffer for each in others for x in each.program.loads}
        _reuse_own_inputs(kernel, [tiling, *kernels.others * (tiling is kernels.main)], shared)


def _reuse_own_inputs(kernel: TritonKernel, candidates: list[Tiling], shared: set[str]) -> None:
    """Reuse an input only if, under every candidate, each thread reads just what it writes."""
    tiling, program = candidates[0], candidates[0].program
    stores = {store.buffer: store for store in program.stores if store.buffer != WORKSPACE}
    loads = Counter(load.buffer for load in program.loads if load.buffer not in shared)
    is_one_pass = not tiling.loop or len(program.passes(tiling.loop.axes)) == 1
    is_plain = is_one_pass and not any(nest.mutated for nest in program.nests)
    loaded_once = [name for name, count in loads.items() if count == 1 and is_plain]
    for nest in program.nests:
        store = stores.get(nest.store.buffer)
        if store is None or any(
            x.block_of(program.stores[store]) < max(x.block, WARP * x.warps) for x in candidates
        ):
            continue
        old = _inductors_choice(kernel, nest.nodes[-1], program.nodes, loaded_once)
        if old is None and tiling.is_long_row and not any(x.mutated for x in program.nests):
            old = next((x for x in loads if _dies_as_large(x, nest.nodes[-1], program.nodes)), None)
        is_free = old in loads and old not in kernel.inplace_update_buffers.values()
        if is_free and program.reads_only_where_it_writes(old, store):
            kernel.inplace_update_buffers[store.buffer] = old
            kernel.args.make_inplace(old, store.buffer)
            kernel.mutations.update((old, store.buffer))


def _dies_as_large(name: str, node: Snode, nodes: list[Snode]) -> bool:
    """Whether buffer `name` dies with this kernel and is as large as the result of `node`.

    Inductor asks only about a node's own inputs, and misses one that arrives through another node.
    """
    scheduler, result = V.graph.scheduler, node.node
    buffer = scheduler.name_to_buf.get(name)
    if not (buffer and config.inplace_buffers and V.graph.wrapper_code.can_reuse(buffer, node)):
        return False
    readers = {user.node.get_name() for user in buffer.users} - {x.get_name() for x in nodes}
    are_own = all(
        type(x.get_output_spec()) is FixedLayout and x.should_allocate()
        for x in (buffer.node, result)
    )
    return (
        are_own
        and readers <= scheduler.completed_operations
        and not (buffer.get_aliases() or buffer.node.is_no_op())
        and can_match_buffer_size(buffer.node, result)
    )


def _inductors_choice(
    kernel: TritonKernel, node: Snode, nodes: list[Snode], loaded_once: list[str]
) -> Any:
    """The input that Inductor would let `node` overwrite, if any.

    The other `nodes` get a `loaded_once` buffer from registers, so they do not count as its users.
    """
    scheduler = V.graph.scheduler
    with Patches() as patches:
        # `decide_inplace_update` also registers the reuse, so give it scratch copies.
        patches.replace(kernel, "args", KernelArgs())
        patches.replace(kernel, "mutations", kernel.mutations.copy())
        patches.replace(kernel, "inplace_update_buffers", {})
        for name in loaded_once:
            buffer = scheduler.name_to_donated_buffer.get(name) or scheduler.name_to_buf.get(name)
            if buffer:
                users = [x for x in buffer.users if x.node is node or x.node not in nodes]
                patches.replace(buffer, "users", users)
        node.decide_inplace_update()
        return next(iter(kernel.inplace_update_buffers.values()), None)
