"""What fused with what, as SVG: a box of ops for each launch, and an arc for each miss."""

from collections.abc import Collection, Iterator, Sequence
from html import escape

from ..plan import Graph, Launch
from .folding import Run
from .words import megabytes

_WIDTH, _LEFT, _LETTER, _ROW, _GAP = 660, 64, 7.3, 22, 7


def picture(graph: Graph, folded: Sequence[Run], anchor: str, changed: Collection[int]) -> str:
    """`changed` holds the ids of launches to stress. Boxes link to `anchor` plus their position."""
    shapes, middles, top = [], {}, 2
    for run in folded:
        if run.times > 1:
            shapes.append(
                f'<text class="faint" x="{_LEFT}" y="{top + 12}">{run.times} times:</text>'
            )
            top += 18
        for at in range(run.start, run.start + run.length):
            launch = graph.launches[at]
            box, height = _box(launch, at, top, 16 * (run.times > 1))
            classes = launch.kind + " call" * (not launch.is_kernel)
            classes += " changed" * (id(launch) in changed)
            shapes.append(f'<a href="#{anchor}{at}"><g class="{escape(classes)}">{box}</g></a>')
            middles[at], top = top + height // 2, top + height + _GAP
    label = "The ops of each launch, and the fusions that were missed"
    body = "".join([*_arcs(graph, middles), *shapes])
    return f'<svg viewBox="0 0 {_WIDTH} {top}" role="img" aria-label="{label}">{body}</svg>'


def _box(launch: Launch, at: int, top: int, indent: int) -> tuple[str, int]:
    left = _LEFT + indent
    x, y, chips = left + 8.0, top + 22, []
    for op in launch.ops:
        width = len(op) * _LETTER + 10
        if x + width > _WIDTH - 8 and x > left + 8:
            x, y = left + 8, y + _ROW
        chips.append(
            f'<rect class="op" x="{x:.0f}" y="{y}" width="{width:.0f}" height="18" rx="4"/>'
        )
        chips.append(f'<text x="{x + 5:.0f}" y="{y + 13}">{escape(op)}</text>')
        x += width + 4
    height = y + _ROW + 2 - top
    extent = f'width="{_WIDTH - left - 2}" height="{height}"'
    frame = f'<rect class="box" x="{left}" y="{top}" {extent} rx="6"/>'
    heading = (
        f'<text x="{left + 8}" y="{top + 15}">'
        f'<tspan class="kind">{at + 1} {escape(launch.kind)}</tspan>'
        f'<tspan class="faint"> {escape(launch.size[:48])}</tspan></text>'
        f'<text class="faint" x="{_WIDTH - 10}" y="{top + 15}" text-anchor="end">'
        f"{megabytes(launch.bytes) if launch.bytes else ''}</text>"
    )
    return frame + heading + "".join(chips), height


def _arcs(graph: Graph, middles: dict[int, int]) -> Iterator[str]:
    for miss in sorted(graph.missed, key=lambda miss: miss.fixable):
        first, last = (access.launch for access in miss.accesses)
        if first in middles and last in middles and (miss.fixable or not miss.shared):
            bend = _LEFT - min(78, 26 + 10 * (last - first) + 14 * miss.shared)
            start, end = middles[first], middles[last]
            path = f"M{_LEFT} {start} C{bend} {start} {bend} {end} {_LEFT} {end}"
            title = f"<title>{escape(miss.category)}: {escape(miss.reason)}</title>"
            yield f'<path class="{"fixable" * miss.fixable}" d="{path}">{title}</path>'
