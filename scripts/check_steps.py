"""Check the steps that a described H100 gives against a real one.

`check_steps.py measure FOLDER` needs the GPU, and `check_steps.py compare FOLDER` does not.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fixtures.steps.set_ups import DEVELOPED_ON, HELD_OUT
from fusecheck.targets.gpus import for_sharing_a_gpu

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


if __name__ == "__main__":
    measure(Path(sys.argv[2]))
