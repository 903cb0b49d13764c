"""record the plans of an unmodified Python program"""

import argparse
import dataclasses
import os
import sys
from pathlib import Path
from typing import Any

from ..common import settings
from ..common.errors import FusecheckError, UsageError
from ..plan import Plan
from ..program import launch
from ..program.request import ProgramRequest
from ..program.run import ProgramFailed, run_program
from ..report.terminal import explanation
from ..runner import Runner
from ..suggest import as_text, suggestions
from ..targets.outcome import nothing_to_guard
from ..workload.job import SCHEDULERS
from .options import add_assignments, output_file

_AS_IT_IS = object()
_NEED_A_TARGET = "world_size", "all_ranks", "timeout", "allow_writes", "suggest"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", help="start the ranks on this target; h100 and its like need no GPU")
    add(
        "--no-target",
        dest="target",
        action="store_const",
        const=_AS_IT_IS,
        help="run the program as it is, although the settings name a target",
    )
    add("--world-size", type=int, metavar="N", help="with --target; default: 1")
    add(
        "--all-ranks",
        action=argparse.BooleanOptionalAction,
        help="without a GPU, not only the first and the last",
    )
    add("--steps", type=int, metavar="N", help="stop after so many steps")
    add("--allow-eager", action="store_true", help="a step that compiles nothing is no error")
    add("--scheduler", choices=SCHEDULERS, default="stock")
    add_assignments(parser, "--config", "OPTION=VALUE", "an Inductor option")
    add("--suggest", action="store_true", help="run again to find settings that remove misses")
    add("--timeout", type=settings.seconds, metavar="SECONDS", help="for each rank")
    add(
        "--allow-writes",
        action="append",
        default=[],
        metavar="PATH",
        help="on a described GPU, let the program really change this file or folder",
    )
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
    command = ["-m"] * (options.module is not None) + words
    program = ProgramRequest.of(
        command, options.scheduler, options.steps, dict(options.config), options.allow_eager
    )
    defaults = settings.load(Path.cwd())
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    target = defaults.target if options.target is None and not under_torchrun else options.target
    has_target = target not in (None, _AS_IT_IS)
    if has_target and under_torchrun:
        raise UsageError("with --target, fusecheck starts the ranks itself: leave torchrun out")
    if has_target:
        return _run_on_target(program, str(target), options, defaults)
    if given := [x for x in _NEED_A_TARGET if getattr(options, x) not in (None, False, [])]:
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in given)
        raise UsageError(f"options such as {flags} need a --target, such as h100 or cuda")
    status, plan = launch.record(program)
    nothing = nothing_to_guard(words[0], plan.ranks if plan else [], program.allow_eager)
    if plan is None or nothing:
        if status:
            return status
        raise FusecheckError(nothing)
    plan = launch.save_with_other_ranks(plan, options.save)
    # Under torchrun, the rank that completes the file speaks for all.
    if not under_torchrun or len(plan.ranks) == plan.world_size:
        _print(plan, options)
    return status


def _run_on_target(
    program: ProgramRequest, target: str, options: argparse.Namespace, defaults: settings.Settings
) -> int:
    arguments: dict[str, Any] = {
        "world_size": 1 if options.world_size is None else options.world_size,
        "all_ranks": defaults.all_ranks if options.all_ranks is None else options.all_ranks,
        # A whole training run is no workload, so it has a limit only if the user has set one.
        "timeout": options.timeout or (defaults.timeout if defaults.has_timeout else None),
    }
    allowed = [*defaults.allow_writes, *options.allow_writes]
    with Runner(target) as runner:

        def run_again(label: str, scheduler: str, more: dict[str, Any]) -> Plan:
            print(f"trying {label}", file=sys.stderr)
            config = {**program.config, **more}
            changed = dataclasses.replace(program, scheduler=scheduler, config=config)
            return run_program(runner, changed, **arguments)

        if options.suggest and not runner.described_gpu:
            raise UsageError(
                "--suggest runs the program many times, and only a described GPU such as h100 "
                "keeps those runs from your files"
            )
        try:
            plan = run_program(runner, program, **arguments, allow_writes=allowed)
        except ProgramFailed as failure:
            failure.plan.save(options.save)
            _print(failure.plan, options)
            raise
        plan.save(options.save)
        _print(plan, options)
        if options.suggest:
            print(f"\n{as_text(suggestions(plan, run_again))}", file=sys.stderr)
    return 0


def _print(plan: Plan, options: argparse.Namespace) -> None:
    print(f"\n{explanation(plan)}\nsaved as {options.save}", file=sys.stderr)
