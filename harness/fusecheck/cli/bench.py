"""time workloads on a GPU under eager, stock and fixed, beside a copy of their bytes"""

import argparse
import itertools
import json
import sys
from collections.abc import Callable

from ..bench.plot import as_picture, check_can_plot
from ..bench.results import Row
from ..bench.run import run
from ..bench.table import as_table, kernel_differences
from ..bench.trial import Trial
from ..common.errors import UsageError
from ..common.files import write_atomically
from ..common.text import printable
from .options import add_assignments, assignment, output_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("workloads", nargs="+", metavar="FILE:NAME")
    add_assignments(parser, "--param", "NAME=VALUE", "an argument of the workloads")
    add_assignments(parser, "--vary", "NAME=A,B,...", "time each of these values of an argument")
    add_assignments(parser, "--config", "OPTION=VALUE", "an Inductor option for both schedulers")
    add_assignments(parser, "--also", "OPTION=VALUE", "also time stock with this option or mode")
    add(
        "--without",
        action="append",
        default=[],
        metavar="FIX",
        help="also time the fixed scheduler without this fix, or the fixes for this purpose",
    )
    add("--phase", choices=("forward", "backward"), help="default: each that there is")
    add("--repeats", type=_at_least(2), default=100, metavar="N")
    add("--jobs", type=_at_least(1), default=1, metavar="N", help="compile N cases at once")
    add("--timing-only", action="store_true", help="leave out eager, and the comparison with it")
    add("--kernels", action="store_true", help="show which kernels make each difference")
    add("--json", action="store_true", help="print one JSON object in place of the table")
    add("--plot", type=output_file, metavar="FILE", help="draw it as .png, .svg or .pdf")


def _at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"expected at least {least}, got {text}")
        return int(text)

    return count


def trials(options: argparse.Namespace) -> list[Trial]:
    varied = {name: _choices(name, values) for name, values in options.vary}
    phases = [options.phase] if options.phase else ["forward", "backward"]
    return [
        Trial(
            workload,
            {**dict(options.param), **dict(zip(varied, values, strict=True))},
            dict(options.config),
            dict(options.also),
            phases,
            options.without,
            options.timing_only,
        )
        for workload in options.workloads
        for values in itertools.product(*varied.values())
    ]


def _choices(name: str, values: object) -> list[object]:
    if isinstance(values, str):  # Not one literal, as in `token,128`.
        return [assignment(f"{name}={value}")[1] for value in values.split(",")]
    if values in ((), []):
        raise UsageError(f"--vary {name} lists no value")
    return list(values) if isinstance(values, list | tuple) else [values]


def main(options: argparse.Namespace) -> int:
    if options.plot:
        check_can_plot(options.plot)
    report = run(trials(options), options.repeats, options.jobs, _show_progress)
    if options.json:
        print(json.dumps(report.to_json(), default=repr))
    else:
        print(
            printable("\n".join([as_table(report), *kernel_differences(report) * options.kernels]))
        )
    if options.plot:
        write_atomically(options.plot, as_picture(report, options.plot))
    return int(report.failed)


def _show_progress(trial: Trial, rows: list[Row]) -> None:
    if sys.stderr.isatty():
        print(printable(f"timed {rows[0].label}"), file=sys.stderr)
