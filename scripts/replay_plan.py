"""Run a saved plan's output code on this machine's GPU, and compare its results with eager's.

This tries code from a torch release that the GPU's machine lacks:

    with_torch.py 2.9 fusecheck explain FILE:NAME --target h100 --scheduler fixed --json > plan.json
    python -m scripts.replay_plan FILE plan.json...
"""

import argparse
import ast
import dataclasses
from collections.abc import Callable
from typing import Any

from fusecheck import Case, Env, Plan, Runner
from fusecheck.common.patches import Patches
from fusecheck.report.phrases import title
from fusecheck.workload import WorkloadRef, build


def replay(env: Env, file: str, path: str) -> Case:
    import torch
    from torch._inductor.graph import GraphLowering

    plan = Plan.load(path)
    params = {name: ast.literal_eval(value) for name, value in plan.params.items()}
    case = build(WorkloadRef.of(f"{file}:{plan.workload}").load(), plan.workload, env, params)
    codes = iter(graph.code for graph in plan.graphs)

    def swap(stock: Callable[..., Any], graph: Any) -> Any:
        result = stock(graph)
        result[0].value, result[0].line_map = next(codes), []
        return result

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        with Patches() as patches:
            patches.wrap(GraphLowering, "codegen", swap)
            return torch._inductor.compile_fx.compile_fx(graph, inputs)

    return dataclasses.replace(case, compile={"backend": backend})


def main() -> None:
    parser = argparse.ArgumentParser(description="Run saved output code, and compare with eager.")
    parser.add_argument("file", help="the file that defines the plans' workloads")
    parser.add_argument("plans", nargs="+")
    options = parser.parse_args()
    with Runner("cuda") as runner:
        for path in options.plans:
            plan = Plan.load(path)
            if not plan.ranks_agree or any(graph.phase != "inference" for graph in plan.graphs):
                parser.error(
                    f"{path}: only inference plans on which the ranks agree can be replayed"
                )
            params = {"file": options.file, "path": path}
            ran = runner.run(f"{__file__}:replay", params=params, world_size=plan.world_size)
            print(f"{title(plan)}: {plan.kernel_count} kernels, matches eager: {ran.matches_eager}")


if __name__ == "__main__":
    main()
