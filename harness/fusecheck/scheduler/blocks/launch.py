"""The scheduler's node for block kernels, and handing them to Inductor's wrapper."""

import inspect
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import sympy
import torch
from torch._inductor.codegen.common import CSE, KernelArgs, WorkspaceArg, WorkspaceZeroMode
from torch._inductor.codegen.simd_kernel_features import SIMDKernelFeatures
from torch._inductor.codegen.triton import FixedTritonConfig, TritonKernel
from torch._inductor.scheduler import FusedSchedulerNode
from torch._inductor.virtualized import V

from ..patches import Patches
from .device import WARP
from .dims import Role
from .kernels import Kernels, stored_by
from .program import TABLE, estimate
from .source import Source
from .tiling import Tiling

_TAKES_SHAPE = "shape" in inspect.signature(CSE.generate).parameters
# Torch 2.8 asks which node of a loop body is being generated, to look up its bounds.
_NO_NODE = SimpleNamespace(current_node=SimpleNamespace(target=""))


class BlockNode(FusedSchedulerNode):
    def __init__(self, scheduler: Any, nodes: Sequence[Any], kernels: Kernels) -> None:
        super().__init__(scheduler, list(nodes))
        self.kernels, program = kernels, kernels.main.program
        widest = max((x.axes | x.reduced for x in program.values), key=program.elements)
        rows, row = (
            sympy.prod((program.axes.sizes[axis] for axis in axes), sympy.S.One)
            for axes in (program.parallel, widest - program.parallel)
        )
        self.group = (self.get_device(), (rows, row))

    @property
    def column_reductions(self) -> set[str]:
        """`sum`, `max` or `min`."""
        values = self.kernels.finish.program.values if self.kernels.finish else ()
        return {value.args[0] for value in values if value.reduced}

    @property
    def table_shape(self) -> tuple[sympy.Expr, sympy.Expr] | None:
        kernels = self.kernels
        return (kernels.main.slots, kernels.table_width) if kernels.finish else None


class _Kernel(TritonKernel):
    """To Inductor, a pointwise kernel with one program for each element."""

    def __init__(self, tiling: Tiling, nodes: Sequence[Any]) -> None:
        self._tiling = tiling
        super().__init__(
            {"x": tiling.programs},
            features=SIMDKernelFeatures(list(nodes), tiling.programs),
            fixed_config=FixedTritonConfig({"num_warps": tiling.warps, "num_stages": 1}),
            override_persistent_reduction=False,
            override_cooperative_reduction=False,
        )

    def want_no_x_dim(self) -> bool:
        return True

    def codegen_range_tree(self) -> None:
        """The source places its own blocks."""

    def triton_tensor_ndim(self) -> int:
        return len(self._tiling.dims)

    def inductor_meta_common(self) -> dict[str, Any]:
        """With what a reader of the output code cannot tell from the grid."""
        tiling = self._tiling
        covered = (x.block if x.role is Role.SHARED else estimate(x.size) for x in tiling.dims)
        return {
            **super().inductor_meta_common(),
            "fusecheck_kind": "mix_order" if tiling.program.swept else "reduction",
            "fusecheck_elements": math.prod(covered),
        }

    def new_variable(self, text: str, dtype: torch.dtype, shape: Sequence[int]) -> Any:
        known = {"shape": tuple(map(str, shape))} if _TAKES_SHAPE else {}
        return self.cse.generate(self.compute, text, dtype=dtype, **known)


def launch(backend: Any, node: BlockNode) -> None:
    kernels, wrapper = node.kernels, V.graph.wrapper_code
    V.graph.removed_buffers |= set(node.get_buffer_names()) - stored_by(node.get_nodes())
    table = None
    if shape := node.table_shape:
        table = WorkspaceArg(
            count=shape[0] * shape[1],
            zero_mode=WorkspaceZeroMode.UNINITIALIZED,
            device=node.get_device(),
            outer_name=WorkspaceArg.unique_name(),
            dtype=torch.float32,
        )
    later = kernels.finish.program.nodes if kernels.finish else []
    for tiling in kernels.all:
        is_main = tiling is kernels.main
        nodes = tiling.program.nodes
        owned = [x for x in nodes if x not in later] if is_main else nodes
        with Patches() as patches:
            if table:  # It lives from the first launch to the second.
                skipped = "deallocation" if is_main else "allocation"
                patches.replace(wrapper, f"generate_workspace_{skipped}", lambda table: None)
            _launch_one(backend, tiling, nodes, owned, table)
    backend.scheduler.free_buffers()


def _launch_one(
    backend: Any, tiling: Tiling, nodes: list[Any], owned: list[Any], table: Any
) -> None:
    kernel = _Kernel(tiling, nodes)
    if table:
        kernel.args.workspace_args.append(table)
    with kernel, V.set_interpreter_handler(_NO_NODE):
        _reuse_inputs(kernel, tiling)
        Source(kernel, tiling, table and table.inner_name).write()
    with V.set_kernel_handler(kernel):
        source = kernel.codegen_kernel()
        kernel.kernel_name = backend.define_kernel(source, nodes, kernel)
        for node in owned:
            node.mark_run()
    backend.codegen_comment(nodes)
    kernel.call_kernel(kernel.kernel_name)


def _reuse_inputs(kernel: Any, tiling: Tiling) -> None:
    """Write over the dying inputs that Inductor would, where each thread reads what it writes."""
    program, arguments, mutations = tiling.program, kernel.args, kernel.mutations
    stores = {store.buffer: store for store in program.stores if store.buffer != TABLE}
    loaded = {load.buffer for load in program.loads}
    for nest in program.nests:
        store = stores.get(nest.store.buffer)
        if store is None or tiling.block_of(program.stores[store]) < max(
            tiling.block, WARP * tiling.warps
        ):
            continue
        # Inductor decides and acts in one step, so let it act on copies.
        kernel.args, kernel.mutations = KernelArgs(), mutations.copy()
        nest.nodes[-1].decide_inplace_update()
        kernel.args, kernel.mutations = arguments, mutations
        old = kernel.inplace_update_buffers.pop(store.buffer, None)
        is_free = old in loaded and old not in kernel.inplace_update_buffers.values()
        if is_free and program.reads_only_where_it_writes(old, store):
            kernel.inplace_update_buffers[store.buffer] = old
            arguments.make_inplace(old, store.buffer)
            mutations.update((old, store.buffer))
