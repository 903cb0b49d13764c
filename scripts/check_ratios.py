"""Check the prices of torchtitan's Llama 3 8B against its published ratios. Needs torchtitan."""

import argparse
import dataclasses
import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fusecheck import Plan, Runner
from fusecheck.program.request import ProgramRequest
from fusecheck.program.run import capture

_INPUTS = Path(__file__).parents[1] / "fixtures" / "torchtitan"
_COMMON = (
    "-m torchtitan.train --model.name llama3 --model.flavor 8B --training.seq-len 8192 "
    f"--model.hf-assets-path {shlex.quote(str(_INPUTS / 'tokenizer'))} "
    f"--training.dataset c4_test --training.dataset-path {shlex.quote(str(_INPUTS / 'text'))} "
    "--activation-checkpoint.mode selective --activation-checkpoint.selective-ac-option op"
)
_COMPILED = "--compile.enable --compile.components model"
_FLOAT8 = f"{_COMPILED} --model.converters quantize.linear.float8"
_BY_TENSOR = (
    f"{_FLOAT8} --quantize.linear.float8.enable-fsdp-float8-all-gather "
    "--quantize.linear.float8.precompute-float8-dynamic-scale-for-fsdp"
)
_TP = f"{_COMPILED} --parallelism.tensor-parallel-degree 8"
RUNS = {
    "eager, batch 2": (8, 2, ""),
    "compiled, batch 2": (8, 2, _COMPILED),
    "float8, batch 2": (8, 2, _BY_TENSOR),
    "compiled, batch 1": (8, 1, _COMPILED),
    "float8 by tensor, batch 1": (8, 1, _BY_TENSOR),
    "float8 by row, batch 1": (8, 1, f"{_FLOAT8} --quantize.linear.float8.recipe-name rowwise"),
    "TP": (64, 8, _TP),
    "async TP": (64, 8, f"{_TP} --parallelism.enable-async-tensor-parallel"),
}
"""The world size, the local batch and the flags. Under TP, a GPU has as many tokens as at 1."""
PUBLISHED = {
    ("compiled, batch 2", "eager, batch 2"): 6667 / 5762,
    ("float8, batch 2", "compiled, batch 2"): 8532 / 6667,
    ("float8 by tensor, batch 1", "compiled, batch 1"): 7690 / 6150,
    ("float8 by row, batch 1", "compiled, batch 1"): 6768 / 6150,
    ("async TP", "TP"): 1.10,
}
_BYTES_PER_MICROSECOND = 2.4e6
"""The cards in those benchmarks have slower memory than an H100 SXM."""
_COMPILED_BATCH_1_MICROSECONDS = 8192 / 6150 * 1e6


def plan_of(name: str, folder: Path) -> Plan:
    if not (path := folder / f"{name}.json").exists():
        world_size, batch, flags = RUNS[name]
        words = shlex.split(f"{_COMMON} {flags} --training.local-batch-size {batch}")
        capture(
            Runner("h100"), ProgramRequest.of(words, "stock", 2, allow_eager=True), [0], world_size
        ).save(path)
    return Plan.load(path)


def microseconds_of(plan: Plan, tensor_share: float) -> float:
    assert plan.machine
    device = dataclasses.replace(plan.machine.device, bytes_per_microsecond=_BYTES_PER_MICROSECOND)
    rates = plan.machine.teraflops
    rates = rates | {name: tensor_share * rates[name] for name in ("bf16", "fp8")}
    machine = dataclasses.replace(plan.machine, device=device, teraflops=rates)
    return dataclasses.replace(plan, machine=machine).step.microseconds or 0


def share_at_500_watts(plan: Plan) -> float:
    """The share of the tensor cores' rate at which this one step has its published speed."""
    low, high = 0.3, 1.0
    while high - low > 0.005:
        middle = (low + high) / 2
        is_slower = microseconds_of(plan, middle) > _COMPILED_BATCH_1_MICROSECONDS
        low, high = (middle, high) if is_slower else (low, middle)
    return high


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the plans are kept for the next run")
    (folder := parser.parse_args().folder).mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        plans = dict(zip(RUNS, pool.map(plan_of, RUNS, [folder] * len(RUNS)), strict=True))
    share = share_at_500_watts(plans["compiled, batch 1"])
    print(f"| Faster run, over slower run | Published | At full rates | At {share:.0%} |")
    for (faster, slower), published in PUBLISHED.items():
        full, limited = (
            microseconds_of(plans[slower], x) / microseconds_of(plans[faster], x)
            for x in (1, share)
        )
        print(f"| {faster}, over {slower} | {published:.2f} | {full:.2f} | {limited:.2f} |")


if __name__ == "__main__":
    main()
