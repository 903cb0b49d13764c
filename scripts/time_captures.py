"""The time and memory of capturing one rank of a large model, with no GPU.

    python scripts/with_torch.py torchtitan-0.2 python -m scripts.time_captures torchtitan
    python scripts/with_torch.py vllm-0.11 python -m scripts.time_captures vllm 10 20 40 80

Each figure is for a fresh process, imports included.
"""

import argparse
import multiprocessing
import os
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

from fusecheck.program.request import ProgramRequest
from fusecheck.program.run import capture
from fusecheck.runner import Runner
from fusecheck.targets.outcome import Done
from fusecheck.workload.job import SCHEDULERS, Job
from scripts.matrix import CHECKOUT

FIXTURES, WORLD_SIZE = CHECKOUT / "fixtures", 8
TORCHTITAN = [
    *("-m", "torchtitan.train", "--model.name=llama3", "--model.flavor=8B", "--compile.enable"),
    f"--model.hf-assets-path={FIXTURES}/torchtitan/tokenizer",
    *("--training.dataset=c4_test", f"--training.dataset-path={FIXTURES}/torchtitan/text"),
    *("--training.seq-len=8192", "--training.local-batch-size=1"),
    "--parallelism.enable-async-tensor-parallel",
]
STEPS = {
    "TP 8": ["--parallelism.tensor-parallel-degree=8", "--training.dtype=bfloat16"],
    "TP 4 x FSDP 2, float8": [
        "--parallelism.tensor-parallel-degree=4",
        "--model.converters=quantize.linear.float8",
    ],
}


def torchtitan(step: str, scheduler: str) -> int:
    program = ProgramRequest.of([*TORCHTITAN, *STEPS[step]], scheduler, steps=1)
    return capture(Runner("h100"), program, [0], WORLD_SIZE).step.launches


def vllm(layers: str, scheduler: str) -> int:
    from fusecheck.targets.described.target import DescribedGpu
    from fusecheck.targets.execution.executor import Executor

    params = {"path": str(FIXTURES / "vllm" / "llama-70b-fp8"), "layers": int(layers)}
    job = Job.of("fusecheck.integrations.vllm:model", params, {}, WORLD_SIZE, scheduler)
    answer = Executor(DescribedGpu()).run(job)
    if not isinstance(answer, Done):
        raise RuntimeError(f"{answer.summary}\n{answer.traceback}")
    return answer.plan.totals().launches


def measured(capture: Callable[[str, str], int], case: str, scheduler: str) -> str:
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # As in a rank.
    quiet = os.open(os.devnull, os.O_WRONLY)
    os.dup2(quiet, 1)
    os.dup2(quiet, 2)
    start = time.monotonic()
    launches = capture(case, scheduler)
    seconds = time.monotonic() - start
    usage = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    peak = max(each.ru_maxrss for each in usage) * 1024
    return f"{case:>24}  {launches:15}  {seconds:7.1f}  {peak / 1e9:9.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("package", choices=("torchtitan", "vllm"))
    parser.add_argument("layers", nargs="*", default=["10", "20", "40", "80"], help="of vLLM")
    parser.add_argument("--scheduler", choices=SCHEDULERS, default="stock")
    options = parser.parse_args()
    capture, cases = (vllm, options.layers) if options.package == "vllm" else (torchtitan, STEPS)
    print(f"{'':24}  launches a step  seconds  peak (GB)")
    for case in cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(measured, capture, case, options.scheduler).result(), flush=True)


if __name__ == "__main__":
    main()
