"""Letting a block kernel write its results over inputs that die with it."""

from collections import Counter
from typing import Any

from torch._inductor.codegen.common import KernelArgs
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.virtualized import V

from ...common.patches import Patches
from ...costs.device import WARP
from ..compat.protocols import Snode
from .kernels import Kernels
from .program import WORKSPACE
from .tiling import Tiling


def reuse_inputs(kernel: TritonKernel, tilings: list[Tiling], kernels: Kernels) -> None:
    """Only inputs that neither another program of the launch reads, nor the `finish` kernel."""
    if kernels.main.program.dots:
        return  # Its results are small, and other programs may still read its inputs.
    for tiling in tilings:
        others = (other for other in (*tilings, kernels.finish) if other and other is not tiling)
        _reuse_own_inputs(kernel, tiling, {x.buffer for each in others for x in each.program.loads})


def _reuse_own_inputs(kernel: TritonKernel, tiling: Tiling, shared: set[str]) -> None:
    """Where each thread reads what it writes."""
    program = tiling.program
    stores = {store.buffer: store for store in program.stores if store.buffer != WORKSPACE}
    loads = Counter(load.buffer for load in program.loads if load.buffer not in shared)
    is_one_pass = not tiling.loop or len(program.passes(tiling.loop.axes)) == 1
    is_plain = is_one_pass and not any(nest.mutated for nest in program.nests)
    loaded_once = [name for name, count in loads.items() if count == 1 and is_plain]
    for nest in program.nests:
        store = stores.get(nest.store.buffer)
        if store is None or tiling.block_of(program.stores[store]) < max(
            tiling.block, WARP * tiling.warps
        ):
            continue
        old = _inductors_choice(kernel, nest.nodes[-1], program.nodes, loaded_once)
        is_free = old in loads and old not in kernel.inplace_update_buffers.values()
        if is_free and program.reads_only_where_it_writes(old, store):
            kernel.inplace_update_buffers[store.buffer] = old
            kernel.args.make_inplace(old, store.buffer)
            kernel.mutations.update((old, store.buffer))


def _inductors_choice(
    kernel: TritonKernel, node: Snode, nodes: list[Snode], loaded_once: list[str]
) -> Any:
    """The other `nodes` get a buffer that is `loaded_once` from registers, so they hold none up."""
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
