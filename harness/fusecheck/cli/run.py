"""record the plans of an unmodified Python program"""

import argparse
import os
import sys

from ..common.errors import FusecheckError, UsageError
from ..program import launch
from ..program.request import Program
from ..program.run import run_program
from ..report.terminal import explanation
from ..runner import Runner
from ..workload.job import SCHEDULERS
from .options import output_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", help="start the ranks on this target; h100 and its like need no GPU")
    add("--world-size", type=int, metavar="N", help="with --target; default: 1")
    add("--all-ranks", action="store_true", help="without a GPU, not only the first and the last")
    add("--steps", type=int, metavar="N", help="stop after so many optimiser steps")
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
    program = Program.of(
        ["-m"] * (options.module is not None) + words, options.scheduler, options.steps
    )
    if options.target is not None:
        return _run_on_target(program, options)
    if options.world_size is not None or options.all_ranks:
        raise UsageError("--world-size and --all-ranks need a --target, such as h100 or cuda")
    status, plan = launch.record(program)
    if plan is None:
        if status:
            return status
        raise FusecheckError(f"nothing was compiled: no graph of {words[0]} reached Inductor")
    plan = launch.save_with_other_ranks(plan, options.save)
    # Under torchrun, the rank that completes the file speaks for all.
    if "TORCHELASTIC_RUN_ID" not in os.environ or len(plan.ranks) == plan.world_size:
        print(f"\n{explanation(plan)}\nsaved as {options.save}", file=sys.stderr)
    return status


def _run_on_target(program: Program, options: argparse.Namespace) -> int:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise UsageError("with --target, fusecheck starts the ranks itself: leave torchrun out")
    world_size = 1 if options.world_size is None else options.world_size
    with Runner(options.target) as runner:
        plan = run_program(runner, program, world_size=world_size, all_ranks=options.all_ranks)
    plan.save(options.save)
    print(f"\n{explanation(plan)}\nsaved as {options.save}", file=sys.stderr)
    return 0
