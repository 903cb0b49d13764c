"""A data-parallel training loop. Its arguments name the edits to make."""

import itertools
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

# Libraries do this as they are imported, and it is no question for the rank.
assert dict(os.environ.items())
edits, rank = sys.argv[1:], int(os.environ["RANK"])
dist.init_process_group("nccl")
teacher = torch.nn.Linear(8, 8).eval()  # It stays in that mode, whatever the model's is.
layers = [torch.nn.Linear(2048, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 8192)]
model = torch.nn.Sequential(*layers).cuda()
for _ in range(300 if "evaluation" in edits else 0):  # As a large model's loading, it is no step.
    (torch.ones(8, 8).cuda() @ torch.ones(8, 8).cuda()).mul_(0.02)
parallel = torch.nn.parallel.DistributedDataParallel(model)
if "hook" in edits:
    parallel.register_comm_hook(None, bf16_compress_hook)
options = {"foreach": False} if "unfused" in edits else {"fused": True}
optimiser = torch.optim.AdamW(model.parameters(), **options)


def penalty(y):
    return F.softplus(y).mean()


if "only_rank_0_compiles" not in edits or rank == 0:
    penalty = torch.compile(penalty)
for step in itertools.count():
    torch.cuda.reset_peak_memory_stats()
    for part in range(2):
        parallel.require_backward_grad_sync = part == 1 or "always_reduces" in edits
        loss = penalty(parallel(torch.randn(1024, 2048, device="cuda")))
        loss.backward()
    if "rank_2_clips" in edits and rank == 2:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    print("peak", torch.cuda.max_memory_allocated())
    optimiser.step()
    optimiser.zero_grad()
    if "evaluation" in edits:
        model.eval()
        with torch.no_grad():
            penalty(model(torch.randn(1 << 16, 2048, device="cuda")))
        model.train()
    if "evaluation" in edits and step == 1:
        [parameter.norm().item() for parameter in model.parameters()]
