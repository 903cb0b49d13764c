"""Time the candidates for matmuls of few tokens on a GPU, and fit their cost. See docs/costs.md."""

import argparse
import dataclasses
import json
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fusecheck.common.patches import Patches
from fusecheck.costs import few_tokens, model
from fusecheck.costs.machine import H100
from fusecheck.costs.work import Work

_SIBLINGS = (
    *((2048, (2048, 512, 512)), (4096, (4096, 1024, 1024)), (1024, (2048, 1024, 1024))),
    *((8192, (1280,)), (1024, (8192,)), (8192, (2048,)), (3584, (8192,)), (2048, (2048,))),
    *((768, (768,)), (3072, (1024,)), (2048, (32000,)), (14336, (4096,)), (4096, (6144,))),
)
_GATED = (2048, (8192,) * 2), (8192, (3584,) * 2), (1024, (3072,) * 2), (4096, (14336,) * 2)
_MOST_CANDIDATES, _COLD_BYTES, _STOCK = 9, 160 << 20, -1
Launcher = Callable[..., Any]


def _cases() -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    while True:
        hidden, widths = shapes = rng.choice((*_SIBLINGS, *_SIBLINGS[:3], *_GATED, *_GATED))
        yield {
            "tokens": rng.choice((1, 1, 4, 16, 16, 32, 64)),
            "hidden": hidden,
            "widths": widths,
            "weights": rng.choice(["bfloat16"] * 8 + ["fp8_only", "transposed"]),
            "norm": rng.random() < 0.5,
            "gated": shapes in _GATED,
        }


def _compiled(params: dict[str, Any], choice: int) -> tuple[Launcher, list[Any], list[Work]] | None:
    """The case as one of its candidates, or as stock's kernels. None if it has too few."""
    import torch
    from torch._inductor.compile_fx import compile_fx

    from fixtures.defects.few_tokens import projections
    from fusecheck.scheduler import fixed_scheduler
    from fusecheck.scheduler.cost import blocks, merges
    from fusecheck.scheduler.fusion import few_token_matmuls

    found: list[Any] = []
    works: list[Work] = []

    def take_all(candidates: list[Any], parts: list[Any], doubt: float) -> tuple[float, Any]:
        if len(candidates) <= max(choice, 0):
            return -1e3, None
        if len(parts) == len(parts[0].scheduler.nodes):
            stocks = [work for part in parts for work in merges.works_of(part)]
            works[:] = stocks if choice == _STOCK else blocks.works_of(candidates[choice])
        return len(parts) - 100 * (choice == _STOCK), candidates[choice]

    def backend(module: Any, inputs: list[Any]) -> Launcher:
        found.extend([compile_fx(module, inputs), [x.to("meta") for x in inputs]])
        return found[0]

    env: Any = SimpleNamespace(device=torch.device("cuda"))
    case = projections(env, **params)
    torch._dynamo.reset()
    with Patches() as patches, fixed_scheduler():
        patches.replace(few_token_matmuls, "best_of", take_all)
        torch.compile(case.fn, backend=backend, dynamic=False)(*case.args)
    return (found[0], found[1], works) if works else None


def _microseconds(launch: Launcher, inputs: list[Any]) -> float:
    """For one of so many layers in a CUDA graph that no weight stays in L2."""
    import torch

    def filled(like: Any) -> Any:
        return torch.empty_like(like, dtype=torch.bfloat16, device="cuda").normal_().to(like.dtype)

    count = min(24, max(4, _COLD_BYTES // sum(x.nbytes for x in inputs)))
    layers, graph = [[*map(filled, inputs)] for _ in range(count)], torch.cuda.CUDAGraph()
    graph.capture_begin()
    for layer in layers:
        launch(*layer)
    graph.capture_end()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for event in (None, start, None, None):
        event and event.record()
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / 3 / count


def _measure(file: Path, jobs: int, seconds: float, number: int, barrier: Any, lock: Any) -> None:
    deadline, ready = time.monotonic() + seconds, []
    os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_FX_GRAPH_CACHE": "0"}
    import torch

    torch.cuda.set_stream(torch.cuda.Stream())
    for params in (x for at, x in enumerate(_cases()) if at % jobs == number):
        if time.monotonic() > deadline:
            break
        for choice in range(_STOCK, _MOST_CANDIDATES):
            try:
                if not (made := _compiled(params, choice)):
                    break
                ready.append((params, choice, *made))
            except Exception as error:  # The other workers wait for this one.
                print(params, choice, "failed:", repr(error)[-300:])
    barrier.wait()
    with lock, file.open("a") as lines:
        for params, choice, launch, inputs, works in ready:
            row = params, choice, _microseconds(launch, inputs), [*map(dataclasses.asdict, works)]
            print(json.dumps(row), file=lines)
        torch.cuda.empty_cache()


def fit(file: Path) -> dict[str, float]:
    """Robust least squares on logarithms. It prints the error, and what its choices gain."""
    import numpy as np
    from scipy import optimize

    rows, start = [*map(json.loads, file.read_text().splitlines())], dict(few_tokens.fitted())

    def estimates(logarithms: Any) -> Any:
        constants = dict(zip(start, np.exp(logarithms), strict=True))

        def time_of(work: Work) -> float:
            if work.kind in few_tokens.KINDS:
                return few_tokens.microseconds(work, H100.device, constants)
            return model.microseconds(work, H100.device)

        return np.array([sum(time_of(Work(**work)) for work in row[3]) for row in rows])

    times, first = np.array([row[2] for row in rows]), np.log([*start.values()])
    # Unbounded, the fit has kernels outrun DRAM, which would not hold for other sizes.
    lowest = [0 if name == "sharpness" else -np.inf for name in start]
    highest = [0 if name.endswith("_bandwidth") else np.inf for name in start]
    found = optimize.least_squares(
        lambda x: np.concatenate([np.log(estimates(x) / times), 0.02 * (x - first)]),
        first,
        bounds=(lowest, highest),
        loss="soft_l1",
        f_scale=0.05,
    ).x
    cases: dict[str, dict[int, tuple[float, float]]] = {}
    for (params, choice, measured, _), estimate in zip(rows, estimates(found), strict=True):
        cases.setdefault(str(params), {})[choice] = estimate, measured
    speeds = [x[_STOCK][1] / min(x.values())[1] for x in cases.values() if _STOCK in x]
    print(f"{len(rows)} timings, median error {np.median(abs(estimates(found) / times - 1)):.1%}")
    print(
        f"its choices: {statistics.geometric_mean(speeds):.2f} x stock, {min(speeds):.2f} at worst"
    )
    return {name: float(f"{x:.3g}") for name, x in zip(start, np.exp(found), strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("measure", "fit"))
    parser.add_argument("file", type=Path)
    parser.add_argument("--seconds", type=float, default=100, help="to spend on compiling")
    options = parser.parse_args()
    if options.action == "fit":
        few_tokens.CONSTANTS_FILE.write_text(json.dumps(fit(options.file), indent=0) + "\n")
        return
    context, jobs = multiprocessing.get_context("spawn"), len(os.sched_getaffinity(0))
    shared = context.Barrier(jobs), context.Lock()
    workers = [
        context.Process(target=_measure, args=(options.file, jobs, options.seconds, at, *shared))
        for at in range(jobs)
    ]
    for step in ("start", "join"):
        for worker in workers:
            getattr(worker, step)()


if __name__ == "__main__":
    main()
