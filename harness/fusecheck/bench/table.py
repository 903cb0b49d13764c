"""A benchmark as a table, which is also valid Markdown."""

from collections import Counter
from collections.abc import Iterator

from .results import KernelTime, Report, Row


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


def kernel_differences(report: Report) -> list[str]:
    """For each row whose code differs, the kernels that only one scheduler has."""
    lines = []
    for row in report.rows:
        stock, fixed = (row.timings.get(name) for name in ("stock", "fixed"))
        if not (stock and fixed and stock.profile and fixed.profile) or stock.code == fixed.code:
            continue
        times = f"{stock.generated:.1f} -> {fixed.generated:.1f}"
        lines += ["", f"{row.label}: {times} microseconds in generated kernels"]
        for sign, own, other in (("-", stock, fixed), ("+", fixed, stock)):
            lines += (f"  {sign} {line}" for line in _only_in(own.profile, other.profile))
    return lines


def _only_in(own: list[KernelTime], other: list[KernelTime]) -> Iterator[str]:
    def what(kernel: KernelTime) -> tuple[str, bool]:
        return kernel.launch or kernel.name[:80], kernel.name.startswith("triton_blk")

    surplus = Counter(map(what, own)) - Counter(map(what, other))
    found = []
    for key, times in surplus.items():
        kernels = [kernel for kernel in own if what(kernel) == key][-times:]
        estimates = [kernel.estimate for kernel in kernels if kernel.estimate is not None]
        note = f" (estimated {sum(estimates):.1f})" * bool(estimates)
        found.append((sum(x.microseconds for x in kernels), f"{times}x {key[0]}{note}"))
    return (f"{total:8.1f}  {text}" for total, text in sorted(found, reverse=True))
