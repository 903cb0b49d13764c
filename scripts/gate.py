"""The fixed scheduler's gate, for a GPU: `python -m scripts.gate`. See docs/checks.md.

Fails if a program fails only under the fixed scheduler, a fix never acts, or the time runs out.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from fusecheck import FusecheckError, Runner
from fusecheck.common.files import write_atomically
from fusecheck.common.text import count
from scripts.differential import FAILED, OK, SKIPPED, STOCK_TOO, Verdict
from scripts.firing import NEEDED
from scripts.fuzz import Task, report, verdicts
from scripts.matrix import CHECKOUT

PAGE = CHECKOUT / "docs" / "gate.md"
SECONDS = 540.0
# The slowest come first, so that no worker is left with one at the end.
_SAMPLED = {"drawn": 2, "models": 8, "blocks": 64, "matmuls": 64, "programs": 64}
_SAMPLED |= {"attention": 64}
_SAMPLED |= {"ops": 256, "edges": 460, "irregular": 120}
_STRIDE = 7
"""Between the seeds of a family, since neighbouring seeds give related ops and models."""


def tasks(turn: int) -> list[Task]:
    from fixtures.generators.ops_alone import OPS

    sampled = [
        (family, _STRIDE * (turn * size + number))
        for family, size in _SAMPLED.items()
        for number in range(size)
    ]
    fixes = [("fixes", number) for number in range(len(NEEDED))]
    alone = [("alone", turn * len(OPS) + number) for number in range(len(OPS))]
    slow = _SAMPLED["drawn"] + _SAMPLED["models"]
    return [*sampled[:slow], *fixes, *sampled[slow:], *alone]


def graphs_changed(found: Sequence[Verdict]) -> Counter[str]:
    return sum((verdict.fixes for verdict in found if verdict.kind == OK), Counter())


def objections(found: Sequence[Verdict], asked: Sequence[Task]) -> list[str]:
    failed = [f"{x.family} {x.seed}" for x in found if x.kind == FAILED]
    idle = [name for name in NEEDED if name not in graphs_changed(found)]
    missing = set(asked) - {(verdict.family, verdict.seed) for verdict in found}
    return [
        *[f"Fail only under the fixed scheduler: {', '.join(failed)}."] * bool(failed),
        *[f"Never acted in a program that passed: {', '.join(idle)}."] * bool(idle),
        *[f"The time ran out with {count(len(missing), 'program')} left."] * bool(missing),
    ]


def page(found: Sequence[Verdict], problems: Sequence[str], setting: str) -> str:
    kinds = OK, STOCK_TOO, SKIPPED, FAILED
    counts = Counter((verdict.family, verdict.kind) for verdict in found)
    families = [
        f"| `{family}` | {' | '.join(str(counts[family, kind]) for kind in kinds)} |"
        for family in sorted({verdict.family for verdict in found})
    ]
    changed = graphs_changed(found)
    verdict = " ".join(problems) or (
        f"Of {len(found):,} programs, none fails only under the fixed scheduler."
    )
    lines = [
        "# Results of the gate\n",
        "<!-- Made by `python -m scripts.gate --write`. -->\n",
        f"{setting}\n{verdict} [The method](checks.md#the-gate).\n",
        "| Family | Pass | Fail under stock too | Skipped | Fail only under fixed |",
        "|---|--:|--:|--:|--:|",
        *families,
        "\n| Fix | Graphs that it changed |\n|---|--:|",
        *(f"| `{name}` | {changed[name]} |" for name in sorted(NEEDED)),
    ]
    return "\n".join(lines) + "\n"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.gate", description=__doc__)
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--jobs", type=int, default=cores, help="processes, which share one GPU")
    parser.add_argument("--turn", type=int, default=0, help="each turn has other programs")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="fail after this long")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write failing programs here")
    parser.add_argument("--write", action="store_true", help="update the manual's results")
    parser.add_argument("--commit", help="for a copy without its history; default: ask git")
    args = parser.parse_args()
    if args.jobs < 1 or args.turn < 0 or args.seconds <= 0:
        parser.error("--jobs and --seconds must be more than 0, and --turn at least 0")
    return args


def _run(args: argparse.Namespace) -> int:
    start, runner = time.monotonic(), Runner(require_gpu=True)
    target, gpu = runner.target, runner.found.gpus[0].name
    ask_git = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    commit = args.commit or subprocess.check_output(ask_git, cwd=CHECKOUT, text=True).strip()
    asked, found = tasks(args.turn), []
    left = args.seconds - (time.monotonic() - start)
    for verdict in verdicts(target, asked, True, args.jobs, left):
        found.append(verdict)
        report(verdict, time.monotonic() - start, args.save)
    setting = (
        f"Measured on commit `{commit}`, on an {gpu} with torch {metadata.version('torch')}: "
        f"turn {args.turn}, {args.jobs} jobs, {time.monotonic() - start:.0f} s."
    )
    problems = objections(found, asked)
    print(text := page(found, problems, setting))
    if args.write:
        write_atomically(PAGE, text)
    return 1 if problems else 0


def main() -> int:
    try:
        return _run(_arguments())
    except (FusecheckError, OSError, subprocess.CalledProcessError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
