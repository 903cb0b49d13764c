"""Many cases through reused ranks with faults mixed in: `python -m scripts.soak`.

Fails on a wrong verdict, on a late report, or if the memory of the ranks or of this process grows.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from fixtures.defects.faulty_ranks import HANGS, MESSAGES, faulty
from fixtures.defects.seams import sequence_parallel
from fusecheck import RankError, Runner

HANG_LIMIT, REPORT_SECONDS = 8.0, 10.0
GROWTH_MB = 50


def megabytes() -> tuple[float, float]:
    """The memory of this process, and of the largest rank."""
    me = psutil.Process()
    ranks = [child.memory_info().rss for child in me.children(recursive=True)]
    return me.memory_info().rss / 1e6, max(ranks) / 1e6


def check_fault(runner: Runner, fault: str, culprit: int, world_size: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        stamp, start = Path(folder, "stamp"), time.time()
        params = {"fault": fault, "culprit": culprit, "stamp": str(stamp)}
        limit = HANG_LIMIT if fault in HANGS else 600
        try:
            runner.run(faulty, params=params, world_size=world_size, timeout=limit)
        except RankError as error:
            due = (
                start + limit
                if fault in HANGS
                else stamp.stat().st_mtime
                if stamp.exists()
                else start
            )
            late = time.time() - due
            print(f"{fault} on rank {culprit}: blamed rank {error.rank} after {late:.1f} s")
            right = (
                error.rank == culprit and MESSAGES[fault] in str(error) and late < REPORT_SECONDS
            )
            return [] if right else [f"{fault} on rank {culprit} gave, {late:.1f} s late:\n{error}"]
    return [f"{fault} on rank {culprit} passed"]


def main() -> int:
    parser = argparse.ArgumentParser(description="Many cases through reused ranks, with faults.")
    parser.add_argument("--target", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--world-size", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, size = random.Random(options.seed), options.world_size
    faults = [fault for fault in MESSAGES if fault != "cuda_error" or options.target == "cuda"]
    # Faults restart the ranks, so they keep to the first half: the second shows a slow leak.
    half = options.cases // 2
    places = chance.sample(range(1, half, 2), min(len(faults), half // 2))
    planned = dict(zip(places, faults, strict=False))
    problems: list[str] = []
    memory = []
    with Runner(options.target) as runner:
        runner.run(faulty, params={"fault": "skips_collective", "culprit": 0})  # Warms its kernels.
        for number in range(options.cases):
            if number in planned:
                problems += check_fault(runner, planned[number], chance.randrange(size), size)
                continue
            seam = {"hidden": 512, "tokens": (128, 48)}
            workload, params = (sequence_parallel, seam) if number % 4 == 3 else (faulty, {})
            scheduler = chance.choice(("stock", "fixed"))
            if not runner.run(
                workload, params=params, world_size=size, scheduler=scheduler
            ).matches_eager:
                problems.append(f"case {number} was not compared with eager")
            memory.append(megabytes())
    settled = memory[-half * 4 // 5 :]
    for name, series in zip(
        ("this process", "the largest rank"), zip(*settled, strict=True), strict=True
    ):
        early, late = statistics.median(series[:8]), statistics.median(series[-8:])
        print(f"{name}: {early:.0f} MB, and {late:.0f} MB {len(series)} cases later")
        if late - early > GROWTH_MB:
            problems.append(f"{name} grew by {late - early:.0f} MB")
    print(
        *problems,
        f"{options.cases} cases, {len(planned)} faults, {len(problems)} problems",
        sep="\n",
    )
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
