"""Programs under the fixed scheduler, compared with eager: `python -m scripts.fuzz`.

Fails if a program fails under the fixed scheduler and not under stock. See docs/checks.md.
"""

import argparse
import os
import queue
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from fusecheck import FusecheckError, Runner
from fusecheck.targets import TARGETS
from scripts.differential import FAILED, FAMILIES, OK, SKIPPED, STOCK_TOO, Verdict, check, source

Task = tuple[str, int]
"""A family and a seed."""


def verdicts(
    target: str, tasks: Sequence[Task], large: bool, jobs: int, seconds: float | None
) -> Iterator[Verdict]:
    """As they come, until all are in or the time is up."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // jobs)))
    os.environ.update(FUSECHECK_STRICT="1", NVIDIA_TF32_OVERRIDE="0")
    deadline = None if seconds is None else time.monotonic() + seconds
    waiting = iter(tasks)
    answers: queue.Queue[Verdict | Exception | None] = queue.Queue()

    def work(runner: Runner) -> None:
        try:
            for family, seed in waiting:
                for verdict in check(runner, seed, large, family):
                    answers.put(verdict)
            answers.put(None)
        except Exception as error:
            answers.put(error)

    with tempfile.TemporaryDirectory(prefix="fusecheck-fuzz-") as folder:
        runners = [Runner(target, leases=Path(folder, str(job))) for job in range(jobs)]
        threads = [threading.Thread(target=work, args=(x,), daemon=True) for x in runners]
        try:
            for thread in threads:
                thread.start()
            working = jobs
            while working:
                left = None if deadline is None else max(0.0, deadline - time.monotonic())
                try:
                    answer = answers.get(timeout=left)
                except queue.Empty:
                    return
                if isinstance(answer, Exception):
                    raise answer
                if answer is None:
                    working -= 1
                else:
                    yield answer
        finally:
            for runner in runners:
                runner.kill()
            for runner in runners:
                runner.close()


def report(verdict: Verdict, seconds: float, save: Path | None) -> None:
    fixes = f"({', '.join(verdict.fixes)})" * bool(verdict.fixes)
    said = " ".join(filter(None, (verdict.kind, verdict.subject, fixes)))
    print(f"{seconds:4.0f} s  {verdict.family} {verdict.seed}: {said}", flush=True)
    if verdict.kind != OK:
        print(verdict.details, flush=True)
        if save and verdict.kind != SKIPPED:
            save.mkdir(parents=True, exist_ok=True)
            (save / f"{verdict.family}_{verdict.seed}.py").write_text(verdict.source)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.fuzz", description=__doc__)
    parser.add_argument("--target", choices=TARGETS, help="default: cuda if there is a GPU")
    parser.add_argument("--family", choices=FAMILIES, default="programs")
    parser.add_argument("--programs", type=int, default=100, help="seeds, that is")
    parser.add_argument("--seed", type=int, default=0, help="the first program's seed")
    parser.add_argument("--jobs", type=int, default=1, help="processes, which share one GPU")
    parser.add_argument("--seconds", type=float, help="stop after this long")
    parser.add_argument(
        "--large",
        action=argparse.BooleanOptionalAction,
        help="give some programs millions of elements (default: on cuda)",
    )
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write failing programs here")
    parser.add_argument("--show", action="store_true", help="print the program of --seed and stop")
    args = parser.parse_args()
    for name in ("programs", "jobs", "seconds"):
        if (value := getattr(args, name)) is not None and value <= 0:
            parser.error(f"--{name} must be more than 0, not {value}")
    return args


def _run(args: argparse.Namespace) -> int:
    target = args.target if args.show and args.target else Runner(args.target).target
    large = target == "cuda" if args.large is None else args.large
    if args.show:
        print(source(args.family, args.seed, large), end="")
        return 0
    tasks = [(args.family, args.seed + number) for number in range(args.programs)]
    counts: Counter[str] = Counter()
    changed, start = 0, time.monotonic()
    for verdict in verdicts(target, tasks, large, min(args.jobs, len(tasks)), args.seconds):
        counts[verdict.kind] += 1
        changed += verdict.kind == OK and bool(verdict.fixes)
        report(verdict, time.monotonic() - start, args.save)
    print(
        f"{counts.total()} programs on {target} in {time.monotonic() - start:.0f} s:"
        f" {counts[OK]} match eager, {counts[STOCK_TOO]} fail under stock too,"
        f" {counts[FAILED]} fail only under the fixed scheduler, {counts[SKIPPED]} were skipped\n"
        f"a fix acted in {changed} of those that match"
    )
    return 1 if counts[FAILED] or not counts[OK] else 0


def main() -> int:
    args = _arguments()
    try:
        return _run(args)
    except FusecheckError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
