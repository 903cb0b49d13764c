"""show what changed between two plans, and exit with 1 on a regression"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

from ..common import secrets
from ..common.errors import FusecheckError, UsageError
from ..common.files import write_atomically
from ..common.text import printable
from ..plan import Plan
from ..plan.change import Change
from ..report.comment import diff_comment, failure_comment
from ..report.diff import Diff, Inconclusive, diff
from ..report.narrowing import narrow
from ..report.parameters import Parameters
from . import diff_options
from .base import revision_beside_working_tree
from .options import run_arguments
from .sides import Compiler, Side, as_wrong_usage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    diff_options.add_to(parser)


def main(options: argparse.Namespace) -> int:
    try:
        found = _compare(options)
    except Exception as error:
        _write_failure(options, error)
        raise
    if options.markdown:
        write_atomically(options.markdown, diff_comment(found))
    if options.html:
        from ..report.html import diff_page

        write_atomically(options.html, diff_page(found))
    _print(json.dumps(_as_json(found)) if options.json else printable(found.text(options.all)))
    return int(found.regressed)


def _write_failure(options: argparse.Namespace, error: Exception) -> None:
    """An earlier run's report must not pass for this one's."""
    given = (*options.param, *options.after_param, *options.config, *options.after_config)
    hidden = secrets.find([*options.words, *(f"{name}={value}" for name, value in given)])
    kind = f"{type(error).__name__}: " * (not isinstance(error, FusecheckError))
    message = secrets.hide(f"{kind}{error}", hidden)
    if options.markdown:
        write_atomically(options.markdown, failure_comment(message))
    if options.html:
        from ..report.html import failure_page

        write_atomically(options.html, failure_page(message))


def _print(text: str) -> None:
    """The exit status is the verdict, even if a reader such as `head` has stopped reading."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        sys.stdout = None


def _sides(options: argparse.Namespace) -> tuple[Side, Side]:
    if options.before is None:
        raise UsageError("give what to compare: a workload, a program or two plans")
    if options.base is not None and options.after:
        raise UsageError("--base gives the first side, so name only one source")
    first = run_arguments(options)
    differs = options.after or options.after_config or options.after_param or options.after_python
    differs = differs or options.base is not None
    second = first | {
        "scheduler": options.after_scheduler or (options.scheduler if differs else "fixed"),
        "config": first["config"] | dict(options.after_config),
        "params": first["params"] | dict(options.after_param),
    }
    program = tuple(options.program), options.steps
    before = Side(options.before, first, options.python, *program)
    after = Side(
        options.after or options.before, second, options.after_python or options.python, *program
    )
    if before.is_saved and not options.after and options.base is None:
        raise UsageError(f"{options.before} is a file, so give a second plan to compare it with")
    if not differs and second == first:
        raise UsageError("both sides are the same: give AFTER or one of the --after options")
    before.check()
    after.check()
    return before, after


def _compare(options: argparse.Namespace) -> Diff:
    sides, revision = _sides(options), None
    # A program runs at least twice here, and only a described GPU keeps that from the user's files.
    target = options.target or ("h100" if options.program else None)
    with ExitStack() as stack, closing(Compiler(target)) as compiler:
        if options.base is not None:
            revision = stack.enter_context(
                revision_beside_working_tree(options.base, *sides, compiler.is_described)
            )
            sides, plans = (revision.before, revision.after), revision.plans(compiler)
        elif options.program and not compiler.is_described:
            raise UsageError(
                "without --base, diff runs a program only on a described GPU such as h100, which "
                "keeps it from your files: save each side with `fusecheck run`, and compare those"
            )
        else:
            with as_wrong_usage():
                plans = compiler.plan(sides[0]), compiler.plan(sides[1])
        found = _judged(*plans, is_quiet=options.json)
        if revision:
            revision.add_to(found)
        if options.narrow and found.changes and not any(side.is_saved for side in sides):
            _narrow(found, sides, compiler)
    return found


def _judged(before: Plan, after: Plan, is_quiet: bool) -> Diff:
    with as_wrong_usage():
        try:
            return diff(before, after)
        except Inconclusive as error:  # What did match is still worth reading.
            if not is_quiet:
                _print(printable(str(error.diff)))
            raise


def _narrow(found: Diff, sides: tuple[Side, Side], compiler: Compiler) -> None:
    before, after = sides
    is_one_source = before.source == after.source
    parameters = Parameters(*(side.arguments["params"] if is_one_source else {} for side in sides))
    is_same_code = is_one_source and before.python == after.python and not before.checkout
    has_told = False

    def compile(side: int, params: Mapping[str, Any] | None, more: dict[str, Any]) -> Plan:
        nonlocal has_told
        if not has_told:
            print("looking for the settings that matter (--no-narrow skips this)", file=sys.stderr)
        has_told = True
        return compiler.plan(sides[side].with_other(params, more), "trying other settings")

    found.narrowed = narrow(found, compile, parameters, is_same_code)


def _as_json(found: Diff) -> dict[str, Any]:
    rows = found.profile.rows.items() if found.profile else ()
    steps = map(dataclasses.asdict, found.steps)
    return {
        "format": 1,
        "regressed": found.regressed,
        "changes": [*map(_change_as_json, found.changes)],
        "microseconds": {"before": found.before.microseconds, "after": found.after.microseconds},
        "step": dict(zip(("before", "after"), steps, strict=True)),
        "launches": [{"rank": rank, **dataclasses.asdict(x)} for rank, own in rows for x in own],
        "narrowed": dataclasses.asdict(found.narrowed),
    }


def _change_as_json(change: Change) -> dict[str, Any]:
    fields = "verdict", "summary", "ranks", "times", "rule", "microseconds", "source"
    return {name: getattr(change, name) for name in fields} | {
        "details": change.explanation(everything=True),
        "causes": [{"text": x.text, "sources": x.sources} for x in change.causes],
        "effects": [{name: getattr(x, name) for name in fields} for x in change.effects],
    }
