"""Offering a graph's kernels to a rule, after Inductor has fused all that it can."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import torch
from torch._inductor import config, ir
from torch._inductor.scheduler import (
    FusedSchedulerNode,
    SchedulerNode,
)
from torch._inductor.virtualized import V

from ..blocks import splits, trial
from ..blocks.dtypes import Unsupported
from ..blocks.kernels import Kernels, plan
from ..blocks.node import BlockNode
from ..blocks.printer import text_of
from ..blocks.render import draft
from ..compat.nodes import STOCK_COMPOSITES, STOCK_MIX_ORDER, option, unfused
from ..compat.protocols import Schedule, Snode
from ..cost.autotuning import other_tilings
from ..failures import fired
from ..rounding import remember_kernel

log = logging.getLogger("fusecheck.scheduler")

# Options under which kernels have duties or numerics that block kernels do not share.
_STAND_ASIDE_IF_SET = (
    *("batch_invariant", "benchmark_kernel", "triton.enable_pdl", "triton.proton_profiling"),
    *("triton.force_cooperative_reductions", "triton.multi_kernel", "nan_asserts"),
)
_STAND_ASIDE_UNLESS_SET = ("triton.persistent_reductions", "triton.codegen_upcast_to_fp32")
_PLACEMENTS = ("node_to_stream", "node_to_mempool")
Rule = Callable[["Draft"], None]


def rule(merge: Rule) -> Callable[[list[Snode], Schedule, list[Snode]], list[Snode]]:
    """Makes `merge` a pass that follows `Scheduler.fuse_nodes`."""

    @functools.wraps(merge)
    def after_fusion(fused: list[Snode], scheduler: Schedule, given: list[Snode]) -> list[Snode]:
        is_whole_graph = given is scheduler.nodes
        return applied(merge, scheduler, fused) if is_whole_graph else fused

    return after_fusion


def late_rule(merge: Rule) -> Callable[[None, Schedule], None]:
    """Makes `merge` a pass that follows `Scheduler.merge_loops`."""

    @functools.wraps(merge)
    def after_merging_loops(_: None, scheduler: Schedule) -> None:
        scheduler.nodes = applied(merge, scheduler, scheduler.nodes)

    return after_merging_loops


def applied(merge: Rule, scheduler: Schedule, nodes: list[Snode]) -> list[Snode]:
    """Apply a rule to `nodes`. The scheduler sees the merges only once all have compiled."""
    if not is_allowed(scheduler):
        return nodes
    graph = Draft(scheduler, nodes)
    merge(graph)
    for node in graph.merged:
        fired(merge.__module__)
        node.kernels.others = other_tilings(node.kernels)
        _compile_on_trial(node)
    graph.commit()
    return graph.nodes


def _compile_on_trial(node: BlockNode) -> None:
    for tilings, source in zip(node.kernels.launches, draft(node), strict=True):
        if log.isEnabledFor(logging.DEBUG):
            log.debug("%s:\n%s", node.get_name(), "\n".join(map(text_of, tilings)))
        trial.compile_with_triton(source, node.kernels.main.device.shared_bytes)


def is_allowed(scheduler: Schedule) -> bool:
    placed = (getattr(scheduler, name, {}) for name in _PLACEMENTS)
    return not (
        torch.version.hip
        or V.graph.cpp_wrapper
        or config.cuda_backend != "triton"
        or any(any(places.values()) for places in placed)
        or any(option(name, False) for name in _STAND_ASIDE_IF_SET)
        or not all(option(name, True) for name in _STAND_ASIDE_UNLESS_SET)
    )


def is_candidate(node: Snode) -> bool:
    known = type(node) in (SchedulerNode, FusedSchedulerNode, BlockNode)
    return (
        (known or type(node).__name__ in STOCK_COMPOSITES)
        and node.get_device().type == "cuda"
        and all(isinstance(part.node, ir.ComputedBuffer) for part in node.get_nodes())
        and not node.get_buffer_names() & V.graph.no_fuse_buffer_names
        and not getattr(node, "has_strict_reduction", bool)()
    )


def _forms(parts: Sequence[Snode], with_column_sums: Sequence[bool]) -> list[Kernels]:
    forms, obstacles = [], []
    for choice in with_column_sums:
        try:
            forms.append(plan(unfused(parts), choice))
        except Unsupported as obstacle:
            obstacles.append(str(obstacle))
    if not forms:
        raise Unsupported("; ".join(obstacles))
    return forms


class Draft:
    """A draft of the scheduler's nodes, kept in an order in which they can run."""

    def __init__(self, scheduler: Schedule, nodes: Sequence[Snode]) -> None:
        self.scheduler = scheduler
        self._slots: list[Snode | None] = list(nodes)
        self._position = {node: at for at, node in enumerate(nodes)}
        self._given = set(nodes)
        self.holder = dict(scheduler.name_to_fused_node)
        """For the name of each unfused node, the node that it is part of."""

    @property
    def merged(self) -> list[BlockNode]:
        return [x for x in self.nodes if isinstance(x, BlockNode) and x not in self._given]

    def commit(self) -> None:
        for merged in self.merged:
            for node in merged.get_nodes():
                remember_kernel(node)
            first = self.scheduler.name_to_fused_node[merged.get_nodes()[0].get_name()]
            for name in _PLACEMENTS:
                if first in (places_of := getattr(self.scheduler, name, {})):
                    places_of[merged] = places_of[first]
        self.scheduler.name_to_fused_node.update(self.holder)

    @property
    def nodes(self) -> list[Snode]:
        return [node for node in self._slots if node is not None]

    def candidates(self) -> Iterator[Snode]:
        """Yield each candidate that has not been merged into another by the time of its turn."""
        return (node for node in self.nodes if node in self._position and is_candidate(node))

    def in_order(self, nodes: Iterable[Snode]) -> list[Snode]:
        return sorted(set(nodes), key=self._position.__getitem__)

    def after(self, node: Snode, count: int) -> list[Snode]:
        following = filter(None, islice(self._slots, self._position[node] + 1, None))
        return list(islice(following, count))

    def distance(self, first: Snode, second: Snode) -> int:
        return abs(self._position[first] - self._position[second])

    def readers(self, buffers: Iterable[str]) -> list[Snode]:
        """The candidates that read these results of other nodes."""
        users = (user.node for name in buffers for user in self.scheduler.name_to_buf[name].users)
        return [x for x in self._holders(users) if is_candidate(x)]

    def with_all_levels(self, node: Snode) -> list[Snode]:
        """`node` and the nodes that hold later levels of the split reductions that begin in it."""
        chains = filter(None, map(splits.chain_from, node.get_nodes()))
        return self.in_order([node, *self._holders(x for _, chain in chains for x in chain)])

    def ends_stocks_sum(self, parts: Sequence[Snode]) -> bool:
        """Whether `parts` finish a split sum that begins in one of stock's mix-order kernels.

        `codegen_mix_order_reduction` drops that second level, and its input.
        """
        reads = (dep.name for node in unfused(parts) for dep in node.read_writes.reads)
        buffers = filter(None, map(self.scheduler.name_to_buf.get, reads))
        firsts = (x.defining_op for x in buffers if getattr(x.node, "_split_size", None))
        holders = (self.holder[node.get_name()] for node in firsts)
        return any(type(x).__name__ == STOCK_MIX_ORDER and x not in parts for x in holders)

    def merge_if(
        self,
        parts: Sequence[Snode],
        gain: Callable[[Kernels], float],
        with_column_sums: Sequence[bool] = (False,),
    ) -> bool:
        """Make one node of `parts`, in the form that gains most, if that gains anything."""
        try:
            if not all(is_candidate(x) and x.get_device() == parts[0].get_device() for x in parts):
                raise Unsupported("another kind of kernel")
            if self.ends_stocks_sum(parts):
                raise Unsupported("stock's mix-order kernel ends this sum itself")
            if self.between(parts) is None:
                raise Unsupported("something else must run in between")
            gains = [(gain(x), x) for x in _forms(parts, with_column_sums)]
            most, kernels = max(gains, key=lambda pair: pair[0])
            if most <= 0:
                return False
        except Unsupported as obstacle:
            log.debug("%s stay apart: %s", [part.get_name() for part in parts], obstacle)
            return False
        self.merge(parts, kernels)
        return True

    def merge(self, parts: Sequence[Snode], kernels: Kernels) -> None:
        """Replace `parts` with one block node. `between(parts)` must not be None."""
        merged: Snode = BlockNode(self.scheduler, parts, kernels)
        if type(parts[0]) is FusedSchedulerNode and len(parts) == 1:
            # The loops are the same, so keep Inductor's spelling of them.
            merged.group = parts[0].group
        earlier, later = self.between(parts) or ([], [])
        places = sorted(self._position.pop(node) for node in (*parts, *earlier, *later))
        gaps = [None] * (len(parts) - 1)
        for at, node in zip(places, (*earlier, merged, *gaps, *later), strict=True):
            self._slots[at] = node
            if node is not None:
                self._position[node] = at
        self.holder.update({x.get_name(): merged for x in merged.get_nodes()})

    def _holders(self, nodes: Iterable[Snode]) -> list[Snode]:
        found = (self.holder.get(node.get_name()) for node in nodes)
        return self.in_order(node for node in found if node in self._position)

    def between(self, parts: Sequence[Snode]) -> tuple[list[Snode], list[Snode]] | None:
        """Split the nodes between `parts` into those that can go first and those that must follow.

        None if one has to come after one part and before another.
        """
        places = [self._position[part] for part in parts]
        earlier: list[Snode] = []
        later: list[Snode] = []
        ours: set[str] = set()
        following: set[str] = set()
        for node in filter(None, self._slots[min(places) : max(places) + 1]):
            if node in parts:
                if not node.ancestors.isdisjoint(following):
                    return None
                ours.update(node.get_operation_names())
            elif not node.ancestors.isdisjoint(ours) or not node.ancestors.isdisjoint(following):
                later.append(node)
                following.update(node.get_operation_names())
            else:
                earlier.append(node)
        return earlier, later
