"""A verified program as the source of an Inductor kernel. Nothing here changes the graph."""

import inspect
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import sympy
import torch
from torch._inductor import metrics
from torch._inductor.codegen.common import CSE, WorkspaceArg, WorkspaceZeroMode
from torch._inductor.codegen.simd_kernel_features import SIMDKernelFeatures
from torch._inductor.codegen.triton import FixedTritonConfig, TritonKernel
from torch._inductor.utils import IndentedBuffer
from torch._inductor.virtualized import V

from ..ranges import guards_for_int32
from .candidates import offered
from .codegen import Source
from .dims import Role
from .ir import Indexed
from .kernels import Kernels
from .matmul.codegen import MatmulSource
from .matmul.tiling import MatmulTiling
from .node import BlockNode
from .program import SPLIT, estimate
from .tiling import Tiling
from .traffic import traffic
from .verify import verify

_TAKES_SHAPE = "shape" in inspect.signature(CSE.generate).parameters
# Torch 2.8 asks which node of a loop body is being generated, to look up its bounds.
_NO_NODE = SimpleNamespace(current_node=SimpleNamespace(target=""))


class Kernel(TritonKernel):
    """A block kernel, which Inductor sees as a pointwise kernel with one element per program."""

    def __init__(self, tilings: Sequence[Tiling], workspace: Any, kernels: Kernels) -> None:
        self._tilings, self._workspace, few = tilings, workspace, kernels.only_for
        self._others = kernels.others if tilings[0] is kernels.main else []
        self._tiling = tiling = tilings[0]
        """The tiling that is being written."""
        programs = sum(each.programs for each in tilings)
        self.nodes = [x for each in tilings for x in each.program.nodes if not x.is_extern()]
        bounds = {programs}.union(*map(_index_bounds, (*tilings, *self._others)))
        if few:  # Autotuning may launch it once at the size that the graph is compiled for.
            largest = sympy.Integer(max(few.most, estimate(few.size)))
            bounds = {sympy.sympify(bound).xreplace({few.size: largest}) for bound in bounds}
        self.int32_guards = guards_for_int32(bounds)
        """What must be guarded when the kernel is launched. None if it indexes in 64 bits."""
        features = SIMDKernelFeatures(self.nodes, programs)
        width = torch.int64 if self.int32_guards is None else torch.int32
        features.select_index_dtype = lambda: width
        super().__init__(
            {"x": programs},
            features=features,
            fixed_config=FixedTritonConfig({"num_warps": tiling.warps, "num_stages": 1}),
            override_persistent_reduction=False,
            override_cooperative_reduction=False,
        )
        if workspace:
            self.args.workspace_args.append(workspace)

    def render(self, prepare: Callable[["Kernel"], None] = lambda kernel: None) -> str:
        for tiling in (*self._tilings, *self._others):
            verify(tiling)
        with self, V.set_interpreter_handler(_NO_NODE):
            prepare(self)
            number = f"tl.program_id(0).to({self.index_dtype})"
            if len(self._tilings) > 1:
                self._write_branches(number)
            else:
                pointer = self._workspace and self._workspace.inner_name
                self._source(pointer).write(self.body, number)
        with V.set_kernel_handler(self):
            source = str(self.codegen_kernel())
        return offered(source, [self._tiling, *self._others]) if self._others else source

    def _source(self, workspace_pointer: str | None) -> Source:
        if isinstance(self._tiling, MatmulTiling):
            return MatmulSource(self, self._tiling, workspace_pointer)
        return Source(self, self._tiling, workspace_pointer, self._others)

    def _write_branches(self, number: str) -> None:
        """Write an `if` for each tiling.

        With `elif`, Triton wants each variable to have one shape.
        """
        self.body.writeline(f"pid = {number}")
        for tiling in self._tilings:
            self._tiling, lines = tiling, IndentedBuffer()
            count = self.kexpr(self.rename_indexing(tiling.programs))
            self._source(None).write(lines, "pid")
            self.body.writeline(f"if (0 <= pid) & (pid < {count}):")
            with self.body.indent():
                self.body.splice(lines)
            self.body.writeline(f"pid -= {count}")

    def estimate_kernel_num_bytes(self) -> int:
        """The kernel's traffic for TORCHINDUCTOR_PROFILE.

        Stock would count one element a program.
        """
        programs = (tiling.program for tiling in self._tilings)
        moved = (traffic(x.nests, {store.buffer for store in x.stores}).total() for x in programs)
        return sum(moved) + (4 * estimate(self._workspace.count) if self._workspace else 0)

    def want_no_x_dim(self) -> bool:
        return True

    def codegen_range_tree(self) -> None:
        """Emit nothing, since `Source` computes the block offsets itself."""

    def triton_tensor_ndim(self) -> int:
        return len({*self._tiling.places.values()})

    def inductor_meta_common(self) -> dict[str, Any]:
        """Add the metadata that a reader of the output code cannot tell from the grid."""
        tiling = self._tiling
        if len(self._tilings) > 1 and not tiling.program.dots:
            return {**super().inductor_meta_common(), "fusecheck_kind": "combo"}
        covered = (x.block if x.role is Role.GRID else estimate(x.size) for x in tiling.dims)
        return {
            **super().inductor_meta_common(),
            "fusecheck_kind": tiling.program.kind,
            "fusecheck_elements": math.prod(covered),
        }

    def new_variable(self, text: str, dtype: torch.dtype, shape: Sequence[int]) -> Any:
        known = {"shape": tuple(map(str, shape))} if _TAKES_SHAPE else {}
        return self.cse.generate(self.compute, text, dtype=dtype, **known)


def workspace_of(node: BlockNode, name: str) -> Any:
    """The workspace between a column sum's two kernels."""
    if not (shape := node.workspace_shape):
        return None
    return WorkspaceArg(
        count=shape[0] * shape[1],
        zero_mode=WorkspaceZeroMode.UNINITIALIZED,
        device=node.get_device(),
        outer_name=name,
        dtype=torch.float32,
    )


def draft(node: BlockNode) -> list[str]:
    """The node's sources as they will be launched, except that no input is written over."""
    counted = metrics.generated_kernel_count
    try:
        with V.graph.set_current_device(node.get_device()):
            workspace, kernels = workspace_of(node, "workspace"), node.kernels
            return [Kernel(x, workspace, kernels).render() for x in kernels.launches]
    finally:
        metrics.generated_kernel_count = counted


def _index_bounds(tiling: Tiling) -> set[sympy.Expr]:
    program = tiling.program
    sizes = {**program.axes.sizes, SPLIT: sympy.Integer(tiling.max_splits)}
    indexed = (value for value in program.values if isinstance(value, Indexed))
    # A dimension's last block, and a loop's last step, reach past its end.
    ends = (dim.size + dim.block * (tiling.max_splits + 1) for dim in tiling.dims)
    return {tiling.programs, *ends}.union(*(value.range(sizes).bounds for value in indexed))
