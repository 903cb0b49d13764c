"""The `fusecheck` command. Exit status: 0 fine, 1 the workload failed, 2 wrong usage."""

import argparse
import ast
import json
import sys
from collections.abc import Sequence
from typing import Any

from .errors import FusecheckError, UsageError
from .job import SCHEDULERS
from .plan import Plan
from .report.terminal import explanation
from .runner import DEFAULT_TIMEOUT, Mismatch, Runner
from .targets import TARGETS


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return int(options.command(options))
    except FusecheckError as error:
        print(f"fusecheck: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        sys.stdout = None
        return 0


def seconds(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, got {text}")
    return float(text)


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError):
        return name, value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fusecheck", description="See what torch.compile fuses.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    explain = commands.add_parser("explain", help="show the launches that a workload compiles to")
    explain.set_defaults(command=_explain)
    add = explain.add_argument
    add("workload", metavar="FILE:NAME")
    add("--world-size", type=int, default=1, metavar="N")
    add("--target", choices=TARGETS, help="default: cuda if there is a GPU, else h100")
    add("--scheduler", choices=SCHEDULERS, default="stock")
    repeated: dict[str, Any] = {"type": _assignment, "action": "append", "default": []}
    add("--config", metavar="OPTION=VALUE", help="an Inductor option", **repeated)
    add("--param", metavar="NAME=VALUE", help="an argument of the workload", **repeated)
    add("--all-ranks", action="store_true", help="without a GPU, not only the first and the last")
    add("--timeout", type=seconds, default=DEFAULT_TIMEOUT, metavar="SECONDS")
    add("--json", action="store_true", help="print the plan as one JSON object")
    add("--code", action="store_true", help="print the first rank's output code too")
    return parser


def _explain(options: argparse.Namespace) -> int:
    try:
        with Runner(options.target) as runner:
            plan = runner.run(
                options.workload,
                params=dict(options.param),
                world_size=options.world_size,
                scheduler=options.scheduler,
                config=dict(options.config),
                all_ranks=options.all_ranks,
                timeout=options.timeout,
            )
    except Mismatch as mismatch:
        _show(mismatch.plan, options)
        raise
    _show(plan, options)
    return 0


def _show(plan: Plan, options: argparse.Namespace) -> None:
    if options.json:
        print(json.dumps(plan.to_json()))
    else:
        print(explanation(plan), *[plan.code] * options.code, sep="\n\n")
    sys.stdout.flush()
