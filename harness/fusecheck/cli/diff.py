"""show what changed between two plans, and exit with 1 on a regression"""

import argparse
import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..common.errors import FusecheckError, UsageError
from ..common.files import write_atomically
from ..common.text import printable
from ..plan import Plan
from ..report.diff import Diff, Inconclusive, diff
from ..report.progress import progress
from ..runner import Runner
from ..workload.job import SCHEDULERS
from . import sources
from .options import add_assignments, add_workload_options, output_file, run_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("before", metavar="BEFORE", help=sources.SOURCE_HELP)
    add(
        "after", metavar="AFTER", nargs="?", help="default: BEFORE again, under the --after options"
    )
    add_workload_options(parser)
    add("--python", metavar="PATH", help="compile in another environment")
    add("--after-scheduler", choices=SCHEDULERS, help="default: fixed, if nothing else differs")
    add_assignments(parser, "--after-config", "OPTION=VALUE", "an Inductor option for AFTER alone")
    add_assignments(parser, "--after-param", "NAME=VALUE", "an argument for AFTER alone")
    add("--after-python", metavar="PATH", help="compile AFTER in another environment")
    add("--json", action="store_true", help="print the changes as one JSON object")
    add("--html", type=output_file, metavar="PATH", help="write a self-contained page")


def main(options: argparse.Namespace) -> int:
    first = run_arguments(options)
    differs = options.after or options.after_config or options.after_param or options.after_python
    if not options.after and sources.is_file(options.before):
        raise UsageError(f"{options.before} is a file, so give a second plan to compare it with")
    second = first | {
        "scheduler": options.after_scheduler or (options.scheduler if differs else "fixed"),
        "config": first["config"] | dict(options.after_config),
        "params": first["params"] | dict(options.after_param),
    }
    if not differs and second == first:
        raise UsageError("both sides are the same: give AFTER or one of the --after options")
    with Runner(options.target) as runner:

        def plan(source: str, python: str | None, arguments: dict[str, Any]) -> Plan:
            if sources.is_file(source):
                with _as_wrong_usage():
                    return sources.read_plan(source)
            sources.check_is_workload(source)
            if python:
                return sources.plan_from_other_python(python, source, options.target, arguments)
            with progress(f"compiling {source}"):
                return runner.run(source, **arguments)

        before = plan(options.before, options.python, first)
        after = plan(
            options.after or options.before, options.after_python or options.python, second
        )
    with _as_wrong_usage():
        try:
            changes = diff(before, after)
        except Inconclusive as error:  # What did match is still worth reading.
            if not options.json:
                print(printable(str(error.diff)), flush=True)
            raise
    if options.html:
        from ..report.html import diff_page

        write_atomically(options.html, diff_page(changes))
    print(json.dumps(_as_json(changes)) if options.json else printable(str(changes)))
    return int(changes.regressed)


def _as_json(found: Diff) -> dict[str, Any]:
    fields = ("verdict", "summary", "details", "ranks", "times", "rule", "microseconds")
    sides = {"before": found.before, "after": found.after}
    rows = found.profile.rows.items() if found.profile else ()
    return {
        "format": 1,
        "regressed": found.regressed,
        "changes": [{name: getattr(change, name) for name in fields} for change in found.changes],
        "microseconds": {side: plan.microseconds for side, plan in sides.items()},
        "step": {side: dataclasses.asdict(plan.step) for side, plan in sides.items()},
        "launches": [{"rank": rank, **dataclasses.asdict(x)} for rank, own in rows for x in own],
    }


@contextmanager
def _as_wrong_usage() -> Iterator[None]:
    """An input that cannot be judged must not get a regression's exit status."""
    try:
        yield
    except FusecheckError as error:
        raise UsageError(str(error)) from None
