"""A small training loop. Given a path, it writes a profile of its later steps there."""

import contextlib
import sys

import torch

words = sys.argv[2:]
layers = torch.nn.Linear(2048, 8192), torch.nn.GELU(), torch.nn.Linear(8192, 2048)
model = torch.nn.Sequential(*layers).cuda().bfloat16()
optimiser = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
mode = "reduce-overhead" if "cuda_graphs" in words else None
forward = torch.compile(lambda x: model(x).float().square().mean(), mode=mode)
x = torch.randn(8192, 2048, device="cuda", dtype=torch.bfloat16)
kinds = torch.profiler.ProfilerActivity
profile = sys.argv[1:2] != ["-"] and torch.profiler.profile(
    activities=[kinds.CUDA, *[kinds.CPU] * ("kernels_only" not in words)],
    schedule=torch.profiler.schedule(wait=4, warmup=1, active=3, repeat=1),
    on_trace_ready=lambda found: found.export_chrome_trace(sys.argv[1]),
)
with profile or contextlib.nullcontext():
    for _ in range(9):
        loss = forward(x)
        loss.backward()
        if "clip" in words:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        loss.item()
        if profile:
            profile.step()
