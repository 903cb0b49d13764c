"""Time the unbacked seam under both schedulers: `python -m scripts.time_unbacked_seam`.

Medians of interleaved CUDA-graph replays, with the L2 cache flushed before each.
"""

import statistics
from types import SimpleNamespace
from typing import Any

import torch

from fixtures.shards import unbacked_norm_quant

REPEATS = 200


def as_cuda_graph(fn: Any, args: Any) -> torch.cuda.CUDAGraph:
    for _ in range(3):
        fn(*args)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fn(*args)
    return graph


def median_microseconds(graphs: list[torch.cuda.CUDAGraph]) -> list[float]:
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    events: list[list[Any]] = [[] for _ in graphs]
    for _ in range(REPEATS):
        for graph, pairs in zip(graphs, events, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flush.zero_()
            start.record()
            graph.replay()
            end.record()
            pairs.append((start, end))
    torch.cuda.synchronize()
    return [1000 * statistics.median(a.elapsed_time(b) for a, b in pairs) for pairs in events]


def main() -> None:
    from fusecheck.scheduler.backend import compile_graph

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    env: Any = SimpleNamespace(device=torch.device("cuda"))
    for rows in (16, 512, 2048, 8192):
        torch._dynamo.reset()
        case = unbacked_norm_quant(env, tokens=[4 * rows])
        compiled = (torch.compile(case.fn, backend=name) for name in ("inductor", compile_graph))
        stock, fixed = median_microseconds([as_cuda_graph(fn, case.args) for fn in compiled])
        print(f"{rows:5} rows: stock {stock:6.1f} us, fixed {fixed:6.1f} us, {stock / fixed:.2f} x")


if __name__ == "__main__":
    main()
