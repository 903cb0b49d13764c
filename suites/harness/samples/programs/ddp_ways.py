"""DDP with each of its options, for three steps. Prints the ways that work."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer


class Net(nn.Module):
    def __init__(self, has_spare):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 64))
        self.spare = nn.Linear(8, 8) if has_spare else None

    def forward(self, x):
        return self.layers(x).sum()


OPTIONS = {
    "unused": {"find_unused_parameters": True},
    "static": {"static_graph": True},
    "views": {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.01},
    **{way: {} for way in ("half", "power", "join", "zero", "host")},
}
dist.init_process_group("nccl")
for way, options in OPTIONS.items():
    device = "cpu" if way == "host" else "cuda"
    net = Net(has_spare=way in ("unused", "static")).to(device)
    model = nn.parallel.DistributedDataParallel(net, **options)
    if way == "half":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if way == "power":
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    if way == "zero":
        optimiser = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    with model.join() if way == "join" else contextlib.nullcontext():
        for _ in range(3):
            model(torch.randn(16, 64, device=device)).backward()
            optimiser.step()
            optimiser.zero_grad()
    print("works:", way)
