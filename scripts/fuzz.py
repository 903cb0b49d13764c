"""Random programs under the fixed scheduler, compared with eager: `python -m scripts.fuzz`.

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
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fixtures import random_blocks, random_programs
from fusecheck import FusecheckError, RankError, Runner
from fusecheck.runner import Mismatch
from fusecheck.targets import DESCRIBED, TARGETS

OK, STOCK_TOO, FAILED = "ok", "stock fails too", "FAILED"
PROGRAM_SECONDS = 120.0
# One config for each kernel: tuning takes most of the time, and schedules nothing differently.
CONFIG = {"triton.autotune_pointwise": False}
FAMILIES = {
    "programs": (random_programs.random_program, random_programs.source),
    "blocks": (random_blocks.random_blocks, random_blocks.source),
}


@dataclass
class Verdict:
    seed: int
    kind: str
    details: str = ""


def check(runner: Runner, seed: int, large: bool = False, family: str = "programs") -> Verdict:
    """Stock runs only if the fixed scheduler fails."""
    fixed = _failure(runner, family, seed, large, "fixed")
    if fixed is None:
        return Verdict(seed, OK)
    stock = _failure(runner, family, seed, large, "stock")
    # Stock's crash is no excuse for a wrong result, nor the reverse.
    shared = stock is not None and isinstance(stock, Mismatch) == isinstance(fixed, Mismatch)
    details = f"fixed: {fixed}\nstock: {stock or 'matches eager'}"
    return Verdict(seed, STOCK_TOO if shared else FAILED, details)


def _failure(
    runner: Runner, family: str, seed: int, large: bool, scheduler: str
) -> RankError | None:
    workload, _ = FAMILIES[family]
    try:
        plan = runner.run(
            workload,
            params={"seed": seed, "large": large},
            scheduler=scheduler,
            config=CONFIG,
            interpret=runner.target in DESCRIBED,
            timeout=PROGRAM_SECONDS,
        )
    except RankError as error:
        return error
    if not plan.matches_eager:
        raise FusecheckError(f"seed {seed}: {'; '.join(plan.notes)}")
    return None


def verdicts(
    target: str,
    seeds: range,
    large: bool,
    jobs: int,
    seconds: float | None,
    family: str = "programs",
) -> Iterator[Verdict]:
    """As they come, until all are in or the time is up."""
    deadline = None if seconds is None else time.monotonic() + seconds
    waiting = iter(seeds)
    answers: queue.Queue[Verdict | Exception] = queue.Queue()

    def work(runner: Runner) -> None:
        try:
            for seed in waiting:
                answers.put(check(runner, seed, large, family))
        except Exception as error:
            answers.put(error)

    with tempfile.TemporaryDirectory(prefix="fusecheck-fuzz-") as folder:
        runners = [Runner(target, leases=Path(folder, str(job))) for job in range(jobs)]
        threads = [threading.Thread(target=work, args=(x,), daemon=True) for x in runners]
        try:
            for thread in threads:
                thread.start()
            for _ in seeds:
                left = None if deadline is None else max(0.0, deadline - time.monotonic())
                try:
                    answer = answers.get(timeout=left)
                except queue.Empty:
                    return
                if isinstance(answer, Exception):
                    raise answer
                yield answer
        finally:
            for runner in runners:
                runner.kill()
            for runner in runners:
                runner.close()


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.fuzz", description=__doc__)
    parser.add_argument("--target", choices=TARGETS, help="default: cuda if there is a GPU")
    parser.add_argument("--family", choices=FAMILIES, default="programs")
    parser.add_argument("--programs", type=int, default=100)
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
    _, source = FAMILIES[args.family]
    if args.show:
        print(source(args.seed, large), end="")
        return 0
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // args.jobs)))
    seeds, start = range(args.seed, args.seed + args.programs), time.monotonic()
    counts: Counter[str] = Counter()
    jobs = min(args.jobs, len(seeds))
    for verdict in verdicts(target, seeds, large, jobs, args.seconds, args.family):
        counts[verdict.kind] += 1
        print(f"{time.monotonic() - start:4.0f} s  seed {verdict.seed}: {verdict.kind}", flush=True)
        if verdict.kind != OK:
            print(verdict.details, flush=True)
            if args.save:
                args.save.mkdir(parents=True, exist_ok=True)
                (args.save / f"seed_{verdict.seed}.py").write_text(source(verdict.seed, large))
    spent = time.monotonic() - start
    print(
        f"{counts.total()} of {len(seeds)} programs on {target} in {spent:.0f} s:"
        f" {counts[OK]} match eager, {counts[STOCK_TOO]} fail under stock too,"
        f" {counts[FAILED]} fail only under the fixed scheduler"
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
