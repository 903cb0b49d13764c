"""Check the steps that a described H100 gives against a real one.

`check_steps.py measure FOLDER` needs the GPU, and `check_steps.py compare FOLDER` does not.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fixtures.steps.set_ups import DEVELOPED_ON, HELD_OUT
from fusecheck import Runner
from fusecheck.cli.sources import read_plan
from fusecheck.profiler.matching import match
from fusecheck.program.request import ProgramRequest
from fusecheck.program.run import capture
from fusecheck.targets.gpus import for_sharing_a_gpu
from scripts.profile_step import MEASURED_STEP

PROGRAM = str(Path(__file__).parents[1] / "fixtures" / "steps" / "train.py")
SET_UPS = DEVELOPED_ON | HELD_OUT
_AT_ONCE, _SECONDS = 8, 150


def measure(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    profiler = [sys.executable, str(Path(__file__).with_name("profile_step.py"))]

    def run(words: str) -> None:
        size, out = SET_UPS[words], folder / words.replace(" ", "-")
        world = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
        world["NCCL_SOCKET_IFNAME"] = "lo"
        Path(f"{out}.store").unlink(missing_ok=True)
        with open(f"{out}.log", "w") as log:
            ranks = [
                subprocess.Popen(
                    ["timeout", str(_SECONDS), *profiler, str(out), PROGRAM, *words.split()],
                    env={**os.environ, **world, **for_sharing_a_gpu(rank)}
                    | {"RANK": str(rank), "LOCAL_RANK": "0", "OMP_NUM_THREADS": "1"},
                    stdout=log,
                    stderr=log,
                )
                for rank in range(size)
            ]
            print(words, [rank.wait() for rank in ranks], flush=True)

    slowest_first = sorted(SET_UPS, key=lambda words: "compile" not in words)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(run, slowest_first))


def compare(folder: Path, set_ups: list[str]) -> None:
    print("| Program | Ranks | Peak, MB | Error | Reserved, MB | Error | Kernels | Unmatched |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for row in pool.map(functools.partial(_row, folder), set_ups):
            print(row, flush=True)


def _row(folder: Path, words: str) -> str:
    out, size = folder / words.replace(" ", "-"), SET_UPS[words]
    program = ProgramRequest.of([PROGRAM, *words.split()], "stock", MEASURED_STEP, allow_eager=True)
    plan = capture(Runner("h100"), program, [0], size)
    plan.save(f"{out}.plan.json")
    measured, cells = json.loads(Path(f"{out}.json").read_text()), [f"`{words}`", str(size)]
    for name in ("peak_bytes", "reserved_bytes"):
        error = getattr(plan.step, name) / measured[name] - 1
        cells += [f"{measured[name] / 1e6:,.0f}", f"{error:+.1%}"]
    timeline, profiled = plan.timeline, read_plan(f"{out}.trace.json.gz").ranks[0].step
    assert timeline and profiled
    found = match(timeline.spans, profiled)
    if unmatched := [x.launch.ops[0] for x in found.only_planned] + [
        x.name for x in found.only_measured
    ]:
        print(f"{words}: {unmatched}", file=sys.stderr)
    return f"| {' | '.join(cells)} | {len(profiled.order)} | {len(unmatched)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("measure", "compare"))
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "set_ups", nargs="*", default=list(SET_UPS), help="to compare; default: all"
    )
    options = parser.parse_args()
    if options.action == "measure":
        measure(options.folder)
    else:
        compare(options.folder, options.set_ups)


if __name__ == "__main__":
    main()
