"""Turning a set of nodes into one tiled kernel, or into two if it holds column sums."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import sympy
import torch
from torch._inductor import config
from torch._inductor.virtualized import V

from ...costs.device import WARP, Device
from ..compat.protocols import Snode
from .dtypes import Unsupported
from .ir import Load, Reduce, Store, Values, symbol
from .program import SPLIT, WORKSPACE, BlockProgram, Space, dtype_of, estimate
from .tiling import Tiling
from .trace import Nest, nests_of

_MOST_NODES = 32
_LEAST_PER_THREAD = 2


class FewTokens(NamedTuple):
    """A dynamic token count, and the largest value of it that a kernel serves."""

    size: sympy.Symbol
    most: int

    def covers(self, other: "FewTokens") -> bool:
        return self.size == other.size and self.most >= other.most


@dataclass
class Kernels:
    main: Tiling
    finish: Tiling | None = None
    """Adds up the main kernel's partial column sums, and computes what follows from them."""
    workspace_width: sympy.Expr = sympy.S.Zero
    beside: list[Tiling] = field(default_factory=list)
    """Tilings that are independent of `main` and share its launch, each on a range of the grid."""
    only_for: FewTokens | None = None
    """The bound on the tokens, if there is one. Above it, the graph launches stock's kernels."""
    others: list[Tiling] = field(default_factory=list)
    """The autotuner may choose one of these in place of `main`."""

    @property
    def launches(self) -> list[list[Tiling]]:
        return [[self.main, *self.beside], *([[self.finish]] if self.finish else [])]

    @property
    def kind(self) -> str:
        """The kind of the first launch, as a Plan names it."""
        return "combo" if self.beside and not self.main.program.dots else self.main.program.kind


def in_one_launch(parts: Sequence[Kernels]) -> Kernels:
    """Combine kernels into one launch. None of them may depend on another."""
    if any(part.finish or part.main.loop for part in parts):
        raise Unsupported("a kernel with a loop shares no launch")
    tilings = [copy.copy(tiling) for part in parts for tiling in part.launches[0]]
    warps = max(map(_warps_in_company, tilings))
    for tiling in tilings:
        tiling.shared_warps = warps
    return Kernels(tilings[0], beside=tilings[1:])


def _warps_in_company(tiling: Tiling) -> int:
    """The warps that a tiling wants in a shared launch.

    With SMs to spare, the launch takes as long as one thread, so each thread should have few
    elements.
    """
    has_spare_sms = estimate(tiling.programs) <= tiling.device.sm_count
    return max(tiling.warps, min(8, tiling.block // (_LEAST_PER_THREAD * WARP)) * has_spare_sms)


def stored_by(nodes: Sequence[Snode]) -> set[str]:
    """The buffers of `nodes` that anything else reads."""
    names = {node.get_name() for node in nodes}
    removable = V.graph.scheduler.can_buffer_be_removed_through_fusion
    buffers = (name for node in nodes for name in node.get_buffer_names())
    return {name for name in buffers if not removable(name, names)}


def plan(nodes: Sequence[Snode], with_column_sums: bool) -> Kernels:
    """`nodes` are unfused, and in an order in which they can run. Raises Unsupported."""
    if len(nodes) > min(_MOST_NODES, config.max_fusion_size):
        raise Unsupported("too many nodes")
    device, stored = Device.of(nodes[0].get_device()), stored_by(nodes)
    nests = sorted(nests_of(nodes), key=lambda nest: nodes.index(nest.nodes[-1]))
    if not with_column_sums:
        return Kernels(Tiling(BlockProgram(nests, stored, Space(nests)), device))
    sums = [nest for nest in nests if is_column_sum(nest)]
    if not sums:
        # One example is a sum over N, H and W.
        sums = [nest for nest in nests if _is_plain_sum(nest)]
    names = {nest.nodes[-1].get_name() for nest in sums}
    later = [nest for nest in nests if any(names & set(node.ancestors) for node in nest.nodes)]
    earlier = [nest for nest in nests if nest not in later]
    _check_order(sums, earlier, later)
    width, places = sympy.S.Zero, {}
    for nest in sums:
        place, count = _flat_index(nest)
        places[nest], width = width + place, width + count
    splits = {nest: SPLIT * width + place for nest, place in places.items()}
    main = Tiling(BlockProgram(earlier, stored, Space(earlier), splits), device)
    finishing = [*(_finish(nest, places[nest], width, main.splits) for nest in sums), *later]
    return Kernels(main, Tiling(BlockProgram(finishing, stored, Space(finishing)), device), width)


def is_column_sum(nest: Nest) -> bool:
    """Whether the nest is one float32 reduction across the rows of the largest thing it reads."""
    if not _is_plain_sum(nest):
        return False
    index = sympy.expand(max(nest.loads, key=lambda load: len(load.axes)).index)
    return any(index.coeff(loop) == 1 for loop in nest.kept)


def _is_plain_sum(nest: Nest) -> bool:
    result = nest.store.value
    is_alone = sum(isinstance(value, Reduce) for value in nest.values) == 1
    return (
        isinstance(result, Reduce)
        and result.dtype == torch.float32
        and is_alone
        and bool(nest.loads)
    )


def _check_order(sums: list[Nest], earlier: list[Nest], later: list[Nest]) -> None:
    if not sums or not set(sums).isdisjoint(later):
        raise Unsupported("no sum that programs can share")
    columns = max(estimate(_flat_index(nest)[1]) for nest in sums)
    written = {
        x for nest in earlier if nest not in sums for x in (nest.store.buffer, *nest.mutated)
    }
    for nest in later:
        if nest.reduced or estimate(_flat_index(nest)[1]) > columns:
            raise Unsupported("more than an epilogue follows a column sum")
        if any(load.buffer in written for load in nest.loads):
            raise Unsupported("a column sum's epilogue reads what the rows' kernel writes")


def _flat_index(nest: Nest) -> tuple[sympy.Expr, sympy.Expr]:
    """A flat index over the nest's results, in the order of its largest load, and their count."""
    widest = max(nest.loads, key=lambda load: len(load.axes), default=nest.store)
    origin = dict.fromkeys(nest.sizes, sympy.S.Zero)

    def stride(loop: sympy.Symbol) -> int:
        """A loop's first step also tells where its index is divided, and so has no coefficient."""
        start, step = (widest.index.xreplace({**origin, loop: sympy.Integer(x)}) for x in (0, 1))
        return estimate(step - start)

    index, count = sympy.S.Zero, sympy.S.One
    for loop in sorted(nest.kept, key=stride):
        index, count = index + count * loop, count * nest.sizes[loop]
    return index, count


def _finish(nest: Nest, place: sympy.Expr, width: sympy.Expr, splits: sympy.Expr) -> Nest:
    """The nest that reduces a column sum's partial results into its buffer."""
    split = symbol(f"i{len(nest.sizes)}")
    sizes = {**{loop: nest.sizes[loop] for loop in nest.kept}, split: splits}
    values = Values(sizes)
    store = nest.store
    assert isinstance(store.value, Reduce)
    partial = values.add(Load(split * width + place, (), WORKSPACE, dtype_of(WORKSPACE)))
    total = values.add(Reduce(store.value.kind, partial, (split,)))
    values.add(Store(store.index, (), store.buffer, store.stored_as, total))
    return Nest(nest.nodes[-1:], sizes, values.all())
