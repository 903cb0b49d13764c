"""Training steps beside the same models patched by Liger: `python -m scripts.against_liger`.

Liger's loss waits for the GPU, which a CUDA graph cannot. So a step's time is that of its kernels.
"""

import argparse
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fixtures.corpus import language_model
from fusecheck.bench.cuda_graphs import record
from fusecheck.bench.profiles import new_profiler
from fusecheck.common.files import locked
from fusecheck.scheduler.backend import compile_graph

VOCABULARIES = {"llama": 128256, "qwen3": 151936, "gemma3_text": 65536}
_TOKENS, _REPEATS = (2, 2048), 7
Step = Callable[[], Any]


def compare(family: str, gpu_lock: Path) -> None:
    """Prints a row for each contender. Liger's patches cannot be undone, so this takes a process."""
    from liger_kernel import transformers as liger

    torch.cuda.set_stream(torch.cuda.Stream())
    network = language_model(torch.device("cuda"), family, VOCABULARIES[family])
    ids = torch.randint(5, VOCABULARIES[family], _TOKENS, device="cuda")
    patch = getattr(liger, f"apply_liger_kernel_to_{family}")
    steps: dict[str, Step] = {}
    facts: dict[str, str] = {}
    kept: list[Any] = []

    def loss_of(ids: torch.Tensor) -> torch.Tensor:
        return network(input_ids=ids, labels=ids).loss

    def enter(name: str, forward: Callable[..., torch.Tensor]) -> None:
        def step() -> torch.Tensor:
            loss = forward(ids)
            torch.autograd.grad(loss, [*network.parameters()])
            return loss.detach()

        step()
        steps[name], before = step, torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        loss = step().item()
        facts[name] = f"{(torch.cuda.max_memory_allocated() - before) / 1e6:.0f} | {loss:.4f}"
        torch.cuda.empty_cache()

    def report() -> None:
        with locked(gpu_lock):
            rounds = [[_milliseconds(x) for x in steps.values()] for _ in range(_REPEATS)]
            torch.cuda.empty_cache()
        for name, times in zip(steps, zip(*rounds, strict=True), strict=True):
            print(f"| {family} | {name} | {statistics.median(times):.2f} | {facts[name]} |")
        steps.clear()

    for name, backend in (("stock", "inductor"), ("fixed", compile_graph)):
        forward = torch.compile(loss_of, backend=backend)
        enter(name, forward)
        # Recorded, since the patches would make Dynamo compile them again.
        graphs = record(forward, [ids], kept)
        steps[name] = lambda graphs=graphs: [graph.replay() for graph in graphs.values()]
    patch(model=network, cross_entropy=True, fused_linear_cross_entropy=False)
    enter("Liger", loss_of)
    enter("Liger, compiled", torch.compile(lambda ids: loss_of(ids)))
    report()
    patch(model=network, fused_linear_cross_entropy=True)
    enter("Liger with its fused linear loss", loss_of)
    report()


def _milliseconds(step: Step) -> float:
    with new_profiler() as profiler:
        step()
        torch.cuda.synchronize()
    events = profiler.profiler.kineto_results.events()
    return sum(x.duration_ns() for x in events if x.device_type().name == "CUDA") / 1e6


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Model | Contender | Milliseconds | Peak MB beside the weights | Loss |", flush=True)
    with tempfile.TemporaryDirectory() as gpu_lock:
        for family in VOCABULARIES:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(compare, (family, Path(gpu_lock)))


if __name__ == "__main__":
    main()
