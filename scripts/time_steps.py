"""Time steps on a real GPU, and capture the same steps on a described H100.

For each step, FOLDER gets its wall time, the profiler's trace and its Plan. `fit_prices.py` and
`check_prices.py` read them. `measure` needs the GPU, and `capture` does not.
"""

import argparse
import gc
import gzip
import hashlib
import json
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from fixtures.timed.names import FITTED, HELD_OUT
from fusecheck import FusecheckError, Runner
from fusecheck.program.request import ProgramRequest
from fusecheck.program.run import capture

PARTS = {"fitted": FITTED, "held_out": HELD_OUT}
_WARM_UP, _ROUNDS, _SECONDS_A_ROUND, _SECONDS_TO_PREPARE, _MOST_AT_ONCE = 4, 3, 0.08, 100, 15
_prepared: list[Callable[[], Any]] = []


def stem(folder: Path, name: str) -> Path:
    return folder / hashlib.sha256(name.encode()).hexdigest()[:12]


def measure(folder: Path, names: Sequence[str]) -> None:
    """Steps are built and compiled side by side, and then timed while all else is quiet."""
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    at_once = max(1, min(_MOST_AT_ONCE, len(os.sched_getaffinity(0)) - 1))
    workers = [_worker() for _ in range(at_once)]
    for start in range(0, len(names), at_once):
        batch = names[start : start + at_once]
        ready = [workers[at].submit(_prepare, name) for at, name in enumerate(batch)]
        wait(ready, _SECONDS_TO_PREPARE)
        for at, name in enumerate(batch):
            if not ready[at].done() or ready[at].exception():
                print(name, "failed:", repr(ready[at].done() and ready[at].exception())[:300])
                workers[at] = _replaced(workers[at])
        for at, name in enumerate(batch):
            is_ready = ready[at].done() and not ready[at].exception()
            if is_ready and (error := workers[at].submit(_time, stem(folder, name)).exception()):
                print(name, "failed:", repr(error)[:300])
                workers[at] = _replaced(workers[at])
        print(f"{start + len(batch)} of {len(names)}, at {time.strftime('%X')}", flush=True)


def _worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _replaced(worker: ProcessPoolExecutor) -> ProcessPoolExecutor:
    for process in worker._processes.values():
        process.kill()
    return _worker()


def _prepare(name: str) -> None:
    import torch

    from fixtures.timed.steps import step_named

    torch._dynamo.reset()
    torch.cuda.empty_cache()
    _prepared[:] = [step := step_named(name)]
    for _ in range(_WARM_UP):
        step()
    with torch.profiler.profile():  # Its first start in a process takes seconds.
        torch.cuda.synchronize()
    gc.collect()
    gc.freeze()  # A full collection in the middle of a small step would outlast it.
    torch.cuda.empty_cache()


def _time(out: Path) -> None:
    import torch

    def seconds(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            _prepared[0]()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    seconds(1)
    steps = int(_SECONDS_A_ROUND / seconds(1))
    wall = statistics.median(seconds(max(steps, 1)) for _ in range(_ROUNDS if steps else 1))
    with torch.profiler.profile() as profile:
        seconds(1)
    profile.export_chrome_trace(f"{out}.trace.json")
    Path(f"{out}.wall.json").write_text(json.dumps({"microseconds": 1e6 * wall}))
    _prepared.clear()
    gc.unfreeze()
    torch.cuda.empty_cache()


def capture_all(folder: Path, names: Sequence[str]) -> None:
    def one(name: str) -> None:
        program = ProgramRequest.of(
            ["-m", "fixtures.timed", *name.split()], "stock", 3, allow_eager=True
        )
        try:
            plan = capture(Runner("h100"), program, [0], 1)
        except FusecheckError as error:
            print(name, "failed:", str(error)[:300], flush=True)
        else:
            text = json.dumps(plan.to_json())
            Path(f"{stem(folder, name)}.plan.json.gz").write_bytes(gzip.compress(text.encode()))

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(one, names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("measure", "capture"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", help=f"{' or '.join(PARTS)}, or a step's name")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    result = ".wall.json" if options.action == "measure" else ".plan.json.gz"
    names = [name for word in options.names for name in PARTS.get(word, [word])]
    names = [x for x in names if not Path(f"{stem(options.folder, x)}{result}").exists()]
    # A batch takes as long as its slowest step, so those that compile go together.
    names.sort(key=lambda name: not {"compile", "cuda_graphs", "flex"} & {*name.split()})
    (measure if options.action == "measure" else capture_all)(options.folder, names)


if __name__ == "__main__":
    main()
