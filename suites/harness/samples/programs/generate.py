"""Generation with no optimiser and no compiler: `generate.py TOKENS [marked] [cuda_graph]`."""

import sys

import torch

import fusecheck

tokens, *ways = sys.argv[1:]
layers = [torch.randn(256, 256, device="cuda") for _ in range(6)]
scale, state = torch.ones(256, device="cuda"), torch.zeros(1, 256, device="cuda")


def forward():
    x = state
    for weight in layers:
        x = (x @ weight) * scale
    state.copy_(x)


if "cuda_graph" in ways:
    forward()  # cuBLAS cannot start during a capture.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        forward()
    forward = graph.replay
for token in range(int(tokens)):
    forward()
    state.argmax().tolist()
    if "marked" in ways and token % 2:
        fusecheck.end_step()
