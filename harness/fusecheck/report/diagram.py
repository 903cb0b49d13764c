"""The geometry of a graph's diagram: a box of ops for each launch, and an arc for each miss."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import groupby

from ..common.sequences import runs
from ..common.text import count
from ..plan import Graph, Launch, Missed

_WIDTH, _LEFT, _LETTER, _ROW, _GAP = 660, 64, 7.3, 22, 7
_CHANGES_DRAWN = 12


class Box:
    def __init__(self, launch: Launch, at: int, is_changed: bool, left: int, top: int) -> None:
        self.launch, self.at, self.is_changed, self.x, self.y = launch, at, is_changed, left, top
        self.ops: list[tuple[str, int, int, int]] = []
        """Each op's name, x, y and width."""
        x, y = left + 8, top + _ROW
        for op in launch.ops:
            width = round(len(op) * _LETTER) + 10
            if x + width > _WIDTH - 8 and x > left + 8:
                x, y = left + 8, y + _ROW
            self.ops.append((op, x, y, width))
            x += width + 4
        self.height = y + _ROW + 2 - top


@dataclass
class Layout:
    width: int = _WIDTH
    height: int = 2
    boxes: list[Box] = field(default_factory=list)
    labels: list[tuple[int, int, str]] = field(default_factory=list)
    """Each has its x and y. They tell of repeats, and of launches that are left out."""
    arcs: list[tuple[Missed, str]] = field(default_factory=list)

    def add_label(self, text: str) -> None:
        self.labels.append((_LEFT, self.height + 12, text))
        self.height += 22


def _add_box(layout: Layout, graph: Graph, at: int, changed: Collection[int], left: int) -> None:
    launch = graph.launches[at]
    layout.boxes.append(Box(launch, at, id(launch) in changed, left, layout.height))
    layout.height += layout.boxes[-1].height + _GAP


def _add_all(layout: Layout, graph: Graph, changed: Collection[int]) -> None:
    for run in runs([(str(launch), id(launch) in changed) for launch in graph.launches]):
        if run.times > 1:
            layout.add_label(f"{run.times} times:")
        for at in range(run.start, run.start + run.length):
            _add_box(layout, graph, at, changed, _LEFT + 16 * (run.times > 1))


def _add_changes(layout: Layout, graph: Graph, changed: Collection[int]) -> None:
    """The first of each kind of changed launch, between its two neighbours."""
    firsts: dict[str, int] = {}
    for at, launch in enumerate(graph.launches):
        if id(launch) in changed:
            firsts.setdefault(str(launch), at)
    shown = {at + step for at in [*firsts.values()][:_CHANGES_DRAWN] for step in (-1, 0, 1)}
    for is_shown, stretch in groupby(range(len(graph.launches)), shown.__contains__):
        positions = list(stretch)
        if is_shown:
            for at in positions:
                _add_box(layout, graph, at, changed, _LEFT)
        elif more := sum(id(graph.launches[at]) in changed for at in positions):
            launches = count(len(positions), "more launch", "more launches")
            layout.add_label(f"... {launches}, of which {more} changed")
        else:
            layout.add_label(
                f"... {count(len(positions), 'unchanged launch', 'unchanged launches')}"
            )


def lay_out(graph: Graph, changed: Collection[int], only_changes: bool = False) -> Layout:
    """`changed` holds the ids of launches to stress. Repeated layers are drawn once."""
    layout = Layout()
    (_add_changes if only_changes else _add_all)(layout, graph, changed)
    middles = {box.at: box.y + box.height // 2 for box in layout.boxes}
    for miss in sorted(graph.missed, key=lambda miss: miss.fixable):
        first, last = (access.launch for access in miss.accesses)
        if first in middles and last in middles and (miss.fixable or not miss.shared):
            bend = _LEFT - min(78, 26 + 10 * (last - first) + 14 * miss.shared)
            start, end = middles[first], middles[last]
            path = f"M{_LEFT} {start} C{bend} {start} {bend} {end} {_LEFT} {end}"
            layout.arcs.append((miss, path))
    return layout
