"""Options that several commands share."""

import argparse
import ast
from pathlib import Path
from typing import Any

from ..common import settings
from ..common.errors import UsageError
from ..common.settings import seconds
from ..workload.job import SCHEDULERS

SWITCHES = ("all_ranks", "compile_kernels", "interpret", "measure_memory", "allow_eager")


def assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError):
        return name, value


def output_file(text: str) -> Path:
    """Check an output path early, so that a slip does not cost a compilation."""
    path = Path(text)
    if path.is_dir() or any(parent.is_file() for parent in path.parents):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text!r}")
    return path


def add_assignments(parser: argparse.ArgumentParser, flag: str, metavar: str, text: str) -> None:
    parser.add_argument(
        flag, type=assignment, action="append", default=[], metavar=metavar, help=text
    )


def add_workload_options(parser: argparse.ArgumentParser) -> None:
    try:
        defaults = settings.load(Path.cwd())
    except UsageError as error:
        # Wrong settings must not stop the commands that have no use for them.
        defaults = settings.Settings()
        parser.set_defaults(wrong_settings=error)
    add = parser.add_argument
    add("--world-size", type=int, default=1, metavar="N")
    add("--target", default=defaults.target, help="default: cuda if there is a GPU, else h100")
    add("--scheduler", choices=SCHEDULERS, default="stock")
    add_assignments(parser, "--config", "OPTION=VALUE", "an Inductor option")
    add_assignments(parser, "--param", "NAME=VALUE", "an argument of the workload")
    add(
        "--all-ranks",
        action=argparse.BooleanOptionalAction,
        default=defaults.all_ranks,
        help="without a GPU, not only the first and the last",
    )
    add("--compile-kernels", action="store_true", help="compile the kernels, and count registers")
    add("--interpret", action="store_true", help="without a GPU, interpret and compare with eager")
    add("--measure-memory", action="store_true", help="measure the peak beside eager's")
    add("--allow-eager", action="store_true", help="a workload that compiles nothing is no error")
    add("--timeout", type=seconds, default=defaults.timeout, metavar="SECONDS")


def run_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `Runner.run`."""
    if error := getattr(options, "wrong_settings", None):
        raise error
    plain = {
        name: getattr(options, name) for name in ("world_size", "scheduler", "timeout", *SWITCHES)
    }
    return {**plain, "params": dict(options.param), "config": dict(options.config)}
