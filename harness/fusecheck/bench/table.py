"""A benchmark as a table, which is also valid Markdown."""

from .results import Report, Row


def as_table(report: Report) -> str:
    names = report.contenders
    lines = [["workload", *names, "stock / fixed", "fixed / copy", "kernels"]]
    for row in report.rows:
        ratios = (row.ratio("stock", "fixed"), row.ratio("fixed", "copy"))
        lines.append(
            [
                row.label.replace("|", "\\|"),
                *(_time(row, name) for name in names),
                *(f"{ratio:.2f}" if ratio else "-" for ratio in ratios),
                " > ".join(_kernels(row, name) for name in ("stock", "fixed")),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    table = [
        "| " + " | ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) + " |"
        for first, *rest in lines
    ]
    title = (
        f"{report.device}, torch {report.torch}: microseconds, the median of {report.repeats} "
        "± half the interquartile range"
    )
    return "\n".join([title, "", *table, "", *_summary(report)])


def _time(row: Row, name: str) -> str:
    if timing := row.timings.get(name):
        return f"{timing.median:.1f} ±{(timing.high - timing.low) / 2:.1f}"
    return "failed" if name in row.problems else "-"


def _kernels(row: Row, name: str) -> str:
    return str(row.timings[name].kernels) if name in row.timings else "-"


def _summary(report: Report) -> list[str]:
    others = [name for name in report.contenders if name not in ("fixed", "copy")]
    means = [f"{mean:.2f} x {name}" for name in others if (mean := report.speedup(name))]
    lines = (
        [f"The fixed scheduler's speed, as a geometric mean: {', '.join(means)}."] if means else []
    )
    for row in report.rows:
        lines += [f"{row.label}: {name} was not timed: {why}" for name, why in row.problems.items()]
    return lines
