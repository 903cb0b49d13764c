"""Training steps beside the same models patched by Liger: `python -m scripts.against_liger`.

Liger's loss waits for the GPU, which a CUDA graph cannot. So a step's time is that of its kernels.
"""

import argparse
import functools
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fixtures.corpus.whole_models import language_model
from fusecheck.bench.cuda_graphs import record
from fusecheck.bench.profiles import new_profiler
from fusecheck.common.files import locked
from fusecheck.scheduler.backend import compile_graph

VOCABULARIES = {"llama": 128256, "qwen3": 151936, "gemma3_text": 65536}
_LENGTH, _REPEATS = 2048, 5


class Contender(NamedTuple):
    step: Callable[[], Any]
    loss: float
    peak_bytes: int


def compare(family: str, sequences: int, gpu_lock: Path) -> None:
    """Liger's patches cannot be undone, so each family needs a process of its own."""
    from liger_kernel import transformers as liger

    torch.cuda.set_stream(torch.cuda.Stream())
    network = language_model(torch.device("cuda"), family, VOCABULARIES[family])
    ids = torch.randint(5, VOCABULARIES[family], (sequences, _LENGTH), device="cuda")
    patch = getattr(liger, f"apply_liger_kernel_to_{family}")
    recorded: dict[str, Contender] = {}
    kept: list[Any] = []

    def loss_of(ids: torch.Tensor) -> torch.Tensor:
        return network(input_ids=ids, labels=ids).loss

    def contender(forward: Callable[..., torch.Tensor]) -> Contender:
        def step() -> torch.Tensor:
            loss = forward(ids)
            torch.autograd.grad(loss, [*network.parameters()])
            return loss.detach()

        step()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        found = Contender(step, step().item(), torch.cuda.max_memory_allocated() - before)
        torch.cuda.empty_cache()
        return found

    def report(name: str, forward: Callable[..., torch.Tensor]) -> None:
        contenders = {**recorded, name: contender(forward)}
        with locked(gpu_lock):
            rounds = [[_milliseconds(x.step) for x in contenders.values()] for _ in range(_REPEATS)]
            torch.cuda.empty_cache()
        for (name, x), times in zip(contenders.items(), zip(*rounds, strict=True), strict=True):
            measured = f"{statistics.median(times):.2f} | {x.peak_bytes / 1e6:.0f} | {x.loss:.4f}"
            print(f"| {family} | {name} | {measured} |", flush=True)

    for name, backend in (("stock", "inductor"), ("fixed", compile_graph)):
        forward = torch.compile(loss_of, backend=backend)
        found = contender(forward)
        # Recorded, since the patches would make Dynamo compile them again.
        graphs = record(forward, [ids], kept).values()
        recorded[name] = found._replace(step=functools.partial(_replay, graphs))
    patch(model=network, cross_entropy=True, fused_linear_cross_entropy=False)
    report("Liger", loss_of)
    patch(model=network, fused_linear_cross_entropy=True)
    report("Liger with its fused linear loss", loss_of)
    del network.forward
    report("Liger, compiled", torch.compile(lambda ids: loss_of(ids)))


def _replay(graphs: Iterable[torch.cuda.CUDAGraph]) -> None:
    for graph in graphs:
        graph.replay()


def _milliseconds(step: Callable[[], Any]) -> float:
    with new_profiler() as profiler:
        step()
        torch.cuda.synchronize()
    events = profiler.profiler.kineto_results.events()
    return sum(x.duration_ns() for x in events if x.device_type().name == "CUDA") / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=8, help=f"each has {_LENGTH} tokens")
    sequences = parser.parse_args().sequences
    print("| Model | Contender | Milliseconds | Peak MB beside the weights | Loss |", flush=True)
    processes = multiprocessing.get_context("spawn").Pool(len(VOCABULARIES), maxtasksperchild=1)
    with tempfile.TemporaryDirectory() as gpu_lock, processes:
        cases = [(family, sequences, Path(gpu_lock)) for family in VOCABULARIES]
        processes.starmap(compare, cases, 1)


if __name__ == "__main__":
    main()
