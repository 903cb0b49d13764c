"""The geometry of a graph's diagram: a box of ops for each launch, and an arc for each miss."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ..common.sequences import runs
from ..plan import Graph, Launch, Missed

_WIDTH, _LEFT, _LETTER, _ROW, _GAP = 660, 64, 7.3, 22, 7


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
    repeats: list[tuple[int, int, int]] = field(default_factory=list)
    """Where a run of boxes is said to repeat, and how often."""
    arcs: list[tuple[Missed, str]] = field(default_factory=list)


def lay_out(graph: Graph, changed: Collection[int]) -> Layout:
    """`changed` holds the ids of launches to stress. Repeated layers are drawn once."""
    layout = Layout()
    for run in runs([(str(launch), id(launch) in changed) for launch in graph.launches]):
        if run.times > 1:
            layout.repeats.append((_LEFT, layout.height + 12, run.times))
            layout.height += 18
        for at in range(run.start, run.start + run.length):
            launch, left = graph.launches[at], _LEFT + 16 * (run.times > 1)
            layout.boxes.append(Box(launch, at, id(launch) in changed, left, layout.height))
            layout.height += layout.boxes[-1].height + _GAP
    middles = {box.at: box.y + box.height // 2 for box in layout.boxes}
    for miss in sorted(graph.missed, key=lambda miss: miss.fixable):
        first, last = (access.launch for access in miss.accesses)
        if first in middles and last in middles and (miss.fixable or not miss.shared):
            bend = _LEFT - min(78, 26 + 10 * (last - first) + 14 * miss.shared)
            start, end = middles[first], middles[last]
            path = f"M{_LEFT} {start} C{bend} {start} {bend} {end} {_LEFT} {end}"
            layout.arcs.append((miss, path))
    return layout
