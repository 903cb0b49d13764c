"""The command line of `diff`, on which its own options may follow a source."""

import argparse
import os
from collections.abc import Sequence
from typing import Any, NoReturn

from ..workload.job import SCHEDULERS
from . import sources
from .options import add_assignments, add_workload_options, output_file

CANNOT_BE_TESTED = 125
"""`git bisect run` skips the commit. It takes any other status from 1 to 127 for a bad one."""
_STEPS = 3
_USAGE = """%(prog)s [OPTIONS] BEFORE [AFTER]
       %(prog)s [OPTIONS] --base REVISION FILE:NAME
       %(prog)s [OPTIONS] --base REVISION (SCRIPT | -m MODULE) [ARGUMENTS ...]"""


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.usage = _USAGE
    parser.set_defaults(before=None, after=None, program=[], words=[])
    _add_options(parser)
    add = parser.add_argument
    add("-m", nargs=argparse.REMAINDER, action=_Sources, help="a module to run, and its arguments")
    add(
        "sources",
        metavar="BEFORE [AFTER]",
        nargs=argparse.REMAINDER,
        action=_Sources,
        help=f"{sources.SOURCE_HELP}; by default AFTER is BEFORE again, under the --after options",
    )


def _add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--base", action=_Base, metavar="REVISION", help="compare it with the working tree")
    add_workload_options(parser)
    add("--steps", type=int, default=_STEPS, metavar="N", help="of a program; default: %(default)s")
    add("--python", metavar="PATH", help="compile in another environment")
    add("--after-scheduler", choices=SCHEDULERS, help="default: fixed, if nothing else differs")
    add_assignments(parser, "--after-config", "OPTION=VALUE", "an Inductor option for AFTER alone")
    add_assignments(parser, "--after-param", "NAME=VALUE", "an argument for AFTER alone")
    add("--after-python", metavar="PATH", help="compile AFTER in another environment")
    add(
        "--narrow",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="recompile to find which of the settings that differ matter",
    )
    add("--all", action="store_true", help="list every change in full")
    add("--json", action="store_true", help="print the changes as one JSON object")
    add("--html", type=output_file, metavar="PATH", help="write a self-contained page")
    add("--markdown", type=output_file, metavar="PATH", help="write a comment for a pull request")


class _Base(argparse.Action):
    def __call__(self, parser: Any, options: Any, value: Any, flag: str | None = None) -> None:
        options.base, options.status_without_verdict = value, CANNOT_BE_TESTED


class _NotOurs(Exception):
    pass


class _Trial(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _NotOurs(message)


class _Sources(argparse.Action):
    def __call__(self, parser: Any, options: Any, values: Any, flag: str | None = None) -> None:
        if not values:
            return
        if options.before is not None:  # argparse has cut the words of `-m` at a `--`.
            options.program += values[values[0] == "--" :]
            return
        is_marked = values[0] == "--" and len(values) > 1
        options.words, (options.before, *rest) = values, values[is_marked:]
        if flag or _is_program(options, rest):
            own, theirs = ([], rest) if is_marked else _divided(rest)
            options.program, rest = [*["-m"] * bool(flag), options.before, *theirs], own
        try:
            _parser_of_the_rest(has_after=not options.program).parse_args(rest, options)
        except _NotOurs as error:
            parser.error(str(error))


def _is_program(options: argparse.Namespace, rest: Sequence[str]) -> bool:
    """A script could also be output code, but that comes with a second file."""
    flags = {word.partition("=")[0] for word in rest}
    is_rerun = options.base is not None or options.after_config or options.after_scheduler
    is_rerun = is_rerun or flags & {"--base", "--after-config", "--after-scheduler"}
    if not is_rerun:
        return False
    if not os.path.isfile(options.before):  # Some commit of a bisection may lack the script.
        return bool(options.before.endswith(".py"))
    with open(options.before, "rb") as file:
        start = file.read(4096)
    is_script = options.before.endswith(".py") or start.startswith(b"#!")
    return is_script and b"# AOT ID" not in start


def _divided(words: list[str]) -> tuple[list[str], list[str]]:
    """Divide the words into our options and the program's. If any is not ours, none is."""
    at = words.index("--") if "--" in words else len(words)
    try:
        _parser_of_the_rest(has_after=False).parse_args(words[:at])
    except _NotOurs:
        return [], words
    return words[:at], words[at + 1 :]


def _parser_of_the_rest(has_after: bool) -> argparse.ArgumentParser:
    parser = _Trial(prog="fusecheck diff", usage=_USAGE, add_help=has_after, allow_abbrev=has_after)
    _add_options(parser)
    if has_after:
        parser.add_argument("after", nargs="?", metavar="AFTER")
    return parser
