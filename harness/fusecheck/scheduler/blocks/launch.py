"""Handing block kernels to Inductor's wrapper: the one stage that changes what is generated."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch._inductor.codegen.common import KernelArgs, WorkspaceArg
from torch._inductor.virtualized import V

from ..device import WARP
from ..patches import Patches
from ..ranges import guard_int32
from .kernels import stored_by
from .node import BlockNode
from .program import WORKSPACE
from .render import Kernel, workspace_of
from .tiling import Tiling


def launch(backend: Any, node: BlockNode) -> None:
    kernels, wrapper = node.kernels, V.graph.wrapper_code
    V.graph.removed_buffers |= set(node.get_buffer_names()) - stored_by(node.get_nodes())
    workspace = workspace_of(node, WorkspaceArg.unique_name()) if kernels.finish else None
    later = kernels.finish.program.nodes if kernels.finish else []
    for tilings in kernels.launches:
        is_main = tilings[0] is kernels.main
        nodes = [node for tiling in tilings for node in tiling.program.nodes]
        owned = [x for x in nodes if x not in later] if is_main else nodes
        with Patches() as patches:
            if workspace:  # It lives from the first launch to the second.
                skipped = "deallocation" if is_main else "allocation"
                patches.replace(wrapper, f"generate_workspace_{skipped}", lambda workspace: None)
            _launch_one(backend, tilings, nodes, owned, workspace)
    backend.scheduler.free_buffers()


def category(stock: Callable[[str], str], source: str) -> str:
    """Makes the names `triton_blk_fused_...`, where Inductor would say `unk`."""
    return "blk" if "'fusecheck_kind'" in source else stock(source)


def _launch_one(
    backend: Any, tilings: list[Tiling], nodes: list[Any], owned: list[Any], workspace: Any
) -> None:
    kernel = Kernel(tilings, workspace)
    guard_int32(kernel.int32_guards or ())
    source = kernel.render(partial(_reuse_inputs, tilings=tilings))
    with V.set_kernel_handler(kernel):
        kernel.kernel_name = backend.define_kernel(source, nodes, kernel)
        for node in owned:
            node.mark_run()
    backend.codegen_comment(nodes)
    kernel.call_kernel(kernel.kernel_name)


def _reuse_inputs(kernel: Any, tilings: list[Tiling]) -> None:
    """Where programs share a launch, only the inputs that no other one reads."""
    for tiling in tilings:
        others = (x for other in tilings if other is not tiling for x in other.program.loads)
        _reuse_own_inputs(kernel, tiling, {load.buffer for load in others})


def _reuse_own_inputs(kernel: Any, tiling: Tiling, shared: set[str]) -> None:
    """Write over the dying inputs that Inductor would, where each thread reads what it writes."""
    program, arguments, mutations = tiling.program, kernel.args, kernel.mutations
    stores = {store.buffer: store for store in program.stores if store.buffer != WORKSPACE}
    loaded = {load.buffer for load in program.loads} - shared
    for nest in program.nests:
        store = stores.get(nest.store.buffer)
        if store is None or tiling.block_of(program.stores[store]) < max(
            tiling.block, WARP * tiling.warps
        ):
            continue
        # `decide_inplace_update` also registers the reuse, so give it scratch arguments.
        kernel.args, kernel.mutations = KernelArgs(), mutations.copy()
        nest.nodes[-1].decide_inplace_update()
        kernel.args, kernel.mutations = arguments, mutations
        old = kernel.inplace_update_buffers.pop(store.buffer, None)
        is_free = old in loaded and old not in kernel.inplace_update_buffers.values()
        if is_free and program.reads_only_where_it_writes(old, store):
            kernel.inplace_update_buffers[store.buffer] = old
            arguments.make_inplace(old, store.buffer)
            mutations.update((old, store.buffer))
