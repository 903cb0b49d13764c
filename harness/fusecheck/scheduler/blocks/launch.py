"""Handing block kernels to Inductor's wrapper: the one stage that changes what is generated."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch._inductor.codegen.common import WorkspaceArg
from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.virtualized import V

from ...common.patches import Patches
from ..compat.protocols import Snode
from ..ranges import guard_int32
from .branches import launch_either
from .kernels import Kernels, stored_by
from .node import BlockNode
from .render import Kernel, workspace_of
from .reuse import reuse_inputs
from .tiling import Tiling


def generate(stock: Callable[..., Any], backend: SIMDScheduling, node: Snode) -> Any:
    if not isinstance(node, BlockNode):
        return stock(backend, node)
    if node.kernels.only_for:
        return launch_either(node, partial(_launch, backend, node))
    V.graph.removed_buffers |= set(node.get_buffer_names()) - stored_by(node.get_nodes())
    return _launch(backend, node)


def without_block_nodes(
    stock: Callable[..., list[Snode]], cls: type, nodes: list[Snode]
) -> list[Snode]:
    """Hide block nodes from Inductor's combo kernels, which cannot hold them."""
    return stock(cls, [node for node in nodes if not isinstance(node, BlockNode)])


def _launch(backend: SIMDScheduling, node: BlockNode) -> None:
    kernels, wrapper = node.kernels, V.graph.wrapper_code
    stored = stored_by(node.get_nodes())
    workspace = workspace_of(node, WorkspaceArg.unique_name()) if kernels.finish else None
    later = kernels.finish.program.nodes if kernels.finish else []
    for tilings in kernels.launches:
        is_main = tilings[0] is kernels.main
        nodes = [*dict.fromkeys(node for tiling in tilings for node in tiling.program.nodes)]
        owned = [x for x in nodes if x not in later] if is_main else nodes
        if kernels.only_for:
            # The other branch needs the intermediate buffers, so they must not count as removed.
            owned = [x for x in owned if not stored.isdisjoint(x.get_buffer_names())]
        with Patches() as patches:
            if workspace:  # The workspace lives from the first launch to the second.
                skipped = "deallocation" if is_main else "allocation"
                patches.replace(wrapper, f"generate_workspace_{skipped}", lambda workspace: None)
            _launch_one(backend, tilings, nodes, owned, workspace, kernels)
    backend.scheduler.free_buffers()


def category(stock: Callable[[str], str], source: str) -> str:
    """Name block kernels `triton_blk_fused_...`, where Inductor would say `unk`."""
    return "blk" if "'fusecheck_kind'" in source else stock(source)


def _launch_one(
    backend: SIMDScheduling,
    tilings: list[Tiling],
    nodes: list[Snode],
    owned: list[Snode],
    workspace: Any,
    kernels: Kernels,
) -> None:
    kernel = Kernel(tilings, workspace, kernels)
    guard_int32(kernel.int32_guards or ())
    source = kernel.render(partial(reuse_inputs, tilings=tilings, kernels=kernels))
    with V.set_kernel_handler(kernel):
        kernel.kernel_name = backend.define_kernel(source, nodes, kernel)
        for node in owned:
            node.mark_run()
    backend.codegen_comment(nodes)
    kernel.call_kernel(kernel.kernel_name)
