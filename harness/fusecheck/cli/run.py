"""record the plans of an unmodified Python program"""

import argparse
import os
import sys

from ..errors import FusecheckError, UsageError
from ..job import SCHEDULERS
from ..program import launch
from ..report.terminal import explanation
from .options import output_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--scheduler", choices=SCHEDULERS, default="stock")
    add(
        "--save",
        type=output_file,
        default="fusecheck-plan.json",
        metavar="PATH",
        help="default: %(default)s",
    )
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    add("script", nargs=argparse.REMAINDER, help="a script to run, and its arguments")


def main(options: argparse.Namespace) -> int:
    words = [*(options.module or ()), *options.script]
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise UsageError("give a script, or -m and a module")
    if options.module is None and not os.path.exists(words[0]):
        raise UsageError(f"there is no script {words[0]!r}")
    arguments = ["-m", *words] if options.module is not None else ["--", *words]
    status, plan = launch.record(arguments, words[0], options.scheduler)
    if plan is None:
        if status:
            return status
        raise FusecheckError(f"nothing was compiled: no graph of {words[0]} reached Inductor")
    plan = launch.save_with_other_ranks(plan, options.save)
    # Under torchrun, the rank that completes the file speaks for all.
    if "TORCHELASTIC_RUN_ID" not in os.environ or len(plan.ranks) == plan.world_size:
        print(f"\n{explanation(plan)}\nsaved as {options.save}", file=sys.stderr)
    return status
