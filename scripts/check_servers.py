"""Check the price of vLLM's decode steps against published servers. See docs/vllm.md."""

import argparse
import csv
import statistics
from dataclasses import replace
from pathlib import Path

from fusecheck import Plan, Runner

_MODEL = Path(__file__).parents[1] / "fixtures" / "vllm" / "llama-70b-fp8"
_MOST_REQUESTS = 8
"""Larger servers spend much of their time on other requests' prefills."""


def plan_on(gpus: int, runner: Runner) -> Plan:
    engine = {"kv_cache_dtype": "fp8", "max_num_seqs": _MOST_REQUESTS}
    params = {"path": str(_MODEL), "layers": 2, "tokens": 8, "context": 1536, "engine": engine}
    return runner.run("fusecheck.integrations.vllm:model", params=params, world_size=gpus)


def step_time(plan: Plan, requests: int, context: int) -> float:
    """The context changes no launch, so one capture serves all."""
    assert plan.server
    for step in plan.server.batches:
        assert step.serving
        step.serving.batch = replace(step.serving.batch, context=context)
    return plan.batch_times()[requests] / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="aiconfigurator's measurements of vLLM servers")
    with open(parser.parse_args().table, newline="") as file:
        rows = [x for x in csv.DictReader(file) if int(x["batch_size"]) <= _MOST_REQUESTS]
    with Runner("h100") as runner:
        plans = {gpus: plan_on(gpus, runner) for gpus in {int(x["tp_size"]) for x in rows}}
    errors = []
    for row in sorted(rows, key=lambda x: [int(x[n]) for n in ("tp_size", "batch_size", "isl")]):
        gpus, requests = int(row["tp_size"]), int(row["batch_size"])
        context, measured = int(row["isl"]) + int(row["osl"]) // 2, float(row["silicon_tpot_ms"])
        estimated = step_time(plans[gpus], requests, context)
        errors.append(error := estimated / measured - 1)
        print(f"{gpus} GPUs, {requests} requests at {context}: {measured:.1f} ms, {error:+.1%}")
    sizes = [*map(abs, errors)]
    print(f"{len(sizes)} servers: median {statistics.median(sizes):.1%}, worst {max(sizes):.1%}")


if __name__ == "__main__":
    main()
