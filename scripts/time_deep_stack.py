"""How the time and memory of capturing a Llama 70B stack on 8 ranks grow with its depth.

    python -m scripts.time_deep_stack [LAYERS ...] [--form F] [--scheduler S] [--save PLAN]

Each depth is captured on rank 0 of the `h100` target, in a fresh process. Its stack is sampled to
tell fusecheck's CPU time from torch's. Python's garbage collector walks the objects of both,
whichever sets it off, so its time is given apart.
"""

import argparse
import gc
import multiprocessing
import resource
import signal
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import FrameType
from typing import Any

import fusecheck
from fusecheck.golden.format import Golden
from fusecheck.job import SCHEDULERS, Done, Job

WORKLOAD = f"{Path(__file__).parents[1]}/fixtures/llama.py:decoder_stack"
WORLD_SIZE = 8
_PACKAGE = str(Path(fusecheck.__file__).parent)
_PARTS = {"describe_graph": "capture", "build": "model"}


class Sampler:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._last = time.process_time()
        self._collecting_since: float | None = None
        gc.callbacks.append(self._collect)
        signal.signal(signal.SIGPROF, self._sample)
        signal.setitimer(signal.ITIMER_PROF, 0.01, 0.01)

    def stop(self) -> None:
        signal.setitimer(signal.ITIMER_PROF, 0)

    def _collect(self, _phase: str, _details: object) -> None:
        if self._collecting_since is None:
            self._collecting_since = time.process_time()
            return
        spent = time.process_time() - self._collecting_since
        self.seconds["gc"] += spent
        self._last += spent
        self._collecting_since = None

    def _sample(self, _signal: int, frame: FrameType | None) -> None:
        if self._collecting_since is not None:
            return
        in_hook = frame is not None and frame.f_code.co_filename.startswith(_PACKAGE)
        part = "capture" if in_hook else "torch"
        while frame is not None:
            if frame.f_code.co_name in _PARTS and frame.f_code.co_filename.startswith(_PACKAGE):
                part = _PARTS[frame.f_code.co_name]
            frame = frame.f_back
        now = time.process_time()
        self.seconds[part] += now - self._last
        self._last = now


def capture(params: dict[str, Any], scheduler: str) -> tuple[Done, dict[str, float], int]:
    from fusecheck.targets.described import DescribedGpu
    from fusecheck.targets.execute import Executor

    executor = Executor(DescribedGpu())
    # One layer first, so that imports and torch's tables of patterns are not counted.
    executor.run(Job.of(WORKLOAD, {**params, "layers": 1}, {}, WORLD_SIZE, scheduler))
    sampler = Sampler()
    answer = executor.run(Job.of(WORKLOAD, params, {}, WORLD_SIZE, scheduler))
    sampler.stop()
    if not isinstance(answer, Done):
        raise RuntimeError(f"{answer.summary}\n{answer.traceback}")
    return answer, sampler.seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("layers", nargs="*", type=int, default=[10, 20, 40, 80])
    parser.add_argument("--form", default="async")
    parser.add_argument("--scheduler", choices=SCHEDULERS, default="stock")
    parser.add_argument("--save", metavar="PLAN", help="write the last plan as JSON")
    options = parser.parse_args()
    print("layers  launches  torch (s)  fusecheck (s)  share  gc (s)  peak (GB)  golden lines")
    for layers in options.layers:
        params = {"layers": layers, "form": options.form, "dtype": "fp8"}
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            done, seconds, peak = process.submit(capture, params, options.scheduler).result()
        facts = done.torch, "h100", done.device, options.scheduler, WORLD_SIZE
        plan = fusecheck.Plan("decoder_stack", *facts, [done.plan])
        if options.save:
            plan.save(options.save)
        theirs, ours = seconds["torch"], seconds["capture"]
        lines = len(str(Golden({plan.release: str(plan)})).splitlines())
        print(
            f"{layers:6}  {len(plan.launches):8}  {theirs:9.1f}  {ours:13.1f}  "
            f"{ours / (ours + theirs):5.1%}  {seconds['gc']:6.1f}  "
            f"{peak / 1e9:9.2f}  {lines:12}",
            flush=True,
        )


if __name__ == "__main__":
    main()
