"""show what a step costs, what it compiles to, and why fusions were missed"""

import argparse
import dataclasses
import json
import sys
from functools import partial
from typing import Any

from ..common.errors import UsageError
from ..common.files import write_atomically
from ..common.text import printable
from ..plan import Plan
from ..report.perfetto import trace_of
from ..report.progress import progress
from ..report.table import misses_as_csv
from ..report.terminal import explanation
from ..runner import Mismatch, Runner
from ..suggest import Suggestion, as_text, faster_switches, suggestions
from . import sources
from .options import add_workload_options, output_file, run_arguments
from .reproducing import Reproducer
from .vllm_switches import switches


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help=sources.SOURCE_HELP)
    add_workload_options(parser)
    add("--suggest", action="store_true", help="recompile to find settings that remove misses")
    add("--all", action="store_true", help="fold no layers and list every fixable miss")
    add("--code", action="store_true", help="print the first rank's output code too")
    add("--json", action="store_true", help="print the plan as one JSON object")
    add("--save", type=output_file, metavar="PATH", help="write the plan")
    add("--csv", type=output_file, metavar="PATH", help="write the table of misses")
    add("--trace", type=output_file, metavar="PATH", help="write the timeline, for Perfetto")
    add("--html", type=output_file, metavar="PATH", help="write a self-contained page")
    add(
        "--repro",
        type=output_file,
        metavar="FILE",
        help="write a short script that shows a miss, a compile crash or a difference from eager",
    )
    add("--miss", type=int, metavar="N", help="the miss for --repro; default: 1, the costliest")


def main(options: argparse.Namespace) -> int:
    reproducer = Reproducer(options)
    if sources.is_file(options.source):
        if options.suggest:
            raise UsageError("--suggest recompiles, so it needs a workload as FILE:NAME")
        plan = sources.read_plan(options.source)
        _report(plan, None, options)
        reproducer.write_from_saved(plan)
        return 0
    sources.check_is_workload(options.source)
    with reproducer.beside_workload():
        with reproducer.writing_faults() as listing_log:
            plan, found = _compile(options, listing_log)
        _report(plan, found, options)
        reproducer.write_miss(plan)
    return 0


def _compile(
    options: argparse.Namespace, listing_log: str | None
) -> tuple[Plan, list[Suggestion] | None]:
    arguments = run_arguments(options)
    with Runner(options.target) as runner:
        runner.listing_log = listing_log

        def recompile(label: str, scheduler: str, more: dict[str, Any], **others: Any) -> Plan:
            print(f"trying {label}", file=sys.stderr)
            changed = {"scheduler": scheduler, "config": arguments["config"] | more, **others}
            with progress(f"compiling with {label}"):
                return runner.run(options.source, **arguments | changed)

        try:
            with progress(f"compiling {options.source}"):
                plan = runner.run(options.source, **arguments)
        except Mismatch as mismatch:
            _report(mismatch.plan, None, options)
            raise
        if not options.suggest:
            return plan, None
        trials = switches(plan, arguments["params"]) if plan.server else ()
        own = (
            (words, partial(recompile, words, plan.scheduler, {}, params=x)) for words, x in trials
        )
        return plan, faster_switches(plan, own) + suggestions(plan, recompile)


def _report(plan: Plan, found: list[Suggestion] | None, options: argparse.Namespace) -> None:
    if options.save:
        plan.save(options.save)
    if options.csv:
        write_atomically(options.csv, misses_as_csv(plan))
    if options.trace:
        write_atomically(options.trace, trace_of(plan))
    if options.html:
        from ..report.html import plan_page

        write_atomically(options.html, plan_page(plan))
    if options.json:
        extra = {} if found is None else {"suggestions": [*map(dataclasses.asdict, found)]}
        print(json.dumps(plan.to_json() | extra), flush=True)
        return
    parts = [explanation(plan, options.all), *[printable(plan.code)] * options.code]
    if found is not None:
        parts.append(as_text(found))
    print(*parts, sep="\n\n", flush=True)
