"""A benchmark as a picture: each contender's time, as a multiple of the copy's."""

import importlib.util
import io
from pathlib import Path

from ..common.errors import UsageError
from .results import Report

_FORMATS = ("png", "svg", "pdf")
_STYLES = {
    "eager": ("#999999", "x"),
    "stock": ("#d55e00", "s"),
    "fixed": ("#0072b2", "o"),
    "liger": ("#009e73", "^"),
}
_OTHER_STYLE = ("#cc79a7", "d")


def check_can_plot(path: Path) -> None:
    if path.suffix[1:].lower() not in _FORMATS:
        raise UsageError(f"cannot plot to {str(path)!r}: end its name in .{', .'.join(_FORMATS)}")
    if not importlib.util.find_spec("matplotlib"):
        raise UsageError("a plot needs matplotlib: pip install 'fusecheck[bench]'")


def as_picture(report: Report, path: Path) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    figure = Figure(figsize=(10, 1.6 + 0.24 * len(report.rows)), layout="constrained")
    axes = figure.subplots()
    for name in (name for name in report.contenders if name != "copy"):
        colour, marker = _STYLES.get(name, _OTHER_STYLE)
        points = [(x, y) for y, row in enumerate(report.rows) if (x := row.ratio(name, "copy"))]
        if points:
            label = name.replace("$", r"\$")
            axes.plot(*zip(*points, strict=True), marker, color=colour, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(report.rows)), [row.label for row in report.rows], parse_math=False)
    axes.set_ylim(len(report.rows) - 0.5, -0.5)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.25, 1.5, 2, 3, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("time, as a multiple of a copy of the same bytes")
    axes.grid(alpha=0.25)
    figure.suptitle(f"{report.device}, torch {report.torch}")
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=100)
    return picture.getvalue()
