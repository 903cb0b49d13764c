"""What a step ran around its graphs: totals of eager ops, and all collectives in their order."""

import dataclasses
from collections.abc import Callable, Hashable

from ...plan.collectives import MOST_RECORDED, started_by
from ...plan.model import Collective, Eager, Graph


class Totals:
    """With `all_inside`, everything that is reported counts as part of the compiled function."""

    def __init__(self, all_inside: bool, on_new: Callable[[Eager], None] | None = None) -> None:
        self._all_inside, self._on_new = all_inside, on_new
        self._uses_gpu = self.is_blind = False
        self._clear()

    def _clear(self) -> None:
        self._placed: dict[Hashable, tuple[Eager, bool]] = {}
        self._since_graph: dict[Hashable, tuple[Eager, bool]] = {}
        self._collectives: list[Collective] = []
        self._last_graph = -1

    def add_op(self, work: Eager, started: Collective | None, on_gpu: bool) -> None:
        work.after = self._last_graph
        work.place = "inside" if self._all_inside else work.place
        if work.place == "outside" and self._last_graph >= 0:
            # This op counts as `between` graphs if another graph follows.
            _add(self._since_graph, work, on_gpu)
        else:
            self._place(work, on_gpu)
        if started and len(self._collectives) < MOST_RECORDED:
            self._collectives.append(started)

    def add_graph(self, position: int, graph: Graph, is_watched: bool) -> None:
        self._uses_gpu = self._uses_gpu or "torch.cuda." in graph.code
        self.is_blind |= not is_watched
        for work, on_gpu in self._since_graph.values():
            self._place(dataclasses.replace(work, place="between"), on_gpu)
        self._since_graph, self._last_graph = {}, position
        if len(self._collectives) < MOST_RECORDED:
            self._collectives += started_by(graph)

    def take(self) -> tuple[list[Eager] | None, list[Collective]]:
        """Take the ops and collectives so far.

        The ops are None if a graph ran on another thread.
        """
        entries = (*self._placed.values(), *self._since_graph.values())
        works = [work for work, on_gpu in entries if self._counts(work, on_gpu)]
        taken = None if self.is_blind else works, self._collectives
        self._clear()
        self._on_new = None  # The totals are now on record.
        return taken

    def _counts(self, work: Eager, on_gpu: bool) -> bool:
        """Whether an op counts.

        If a GPU is in use, the host's ops are taken for the data loader's.
        """
        return on_gpu or not self._uses_gpu

    def _place(self, work: Eager, on_gpu: bool) -> None:
        is_new = _add(self._placed, work, on_gpu)
        if is_new and self._on_new and work.place != "outside" and self._counts(work, on_gpu):
            self._on_new(work)


def _add(totals: dict[Hashable, tuple[Eager, bool]], work: Eager, on_gpu: bool) -> bool:
    what = work.op, *work.dtypes, tuple(work.group or ()), work.reduce_op, on_gpu
    total, _ = totals.setdefault((*what, work.source, work.reason, work.place), (work, on_gpu))
    if total is not work:
        total.times += work.times
        total.bytes += work.bytes
    return total is work
