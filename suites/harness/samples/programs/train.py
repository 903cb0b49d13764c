"""An ordinary training script that knows nothing of fusecheck: `train.py none|ddp|fsdp|tp|cp`."""

import contextlib
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Block(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.norm = nn.RMSNorm(dim)
        self.up, self.down = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)

    def forward(self, x):
        q, k, v = self.up(self.norm(x)).unflatten(-1, (-1, 3, 64)).permute(3, 0, 2, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.down(mixed.transpose(1, 2).flatten(2))


def sequence_shards(kind, mesh, *tensors):
    if kind != "cp":
        return contextlib.nullcontext()
    from torch.distributed.tensor.experimental import context_parallel

    return context_parallel(mesh, buffers=list(tensors), buffer_seq_dims=[1] * len(tensors))


def main(kind):
    dist.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    embed, head, blocks = nn.Embedding(1024, 512), nn.Linear(512, 1024), [Block(512) for _ in "abc"]
    head.weight = embed.weight
    model = nn.Sequential(embed, *blocks, head).cuda()
    assert head.weight is embed.weight
    for block in blocks:
        if kind == "tp":
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        block.compile()
    if kind == "fsdp":
        for part in (*blocks, model):
            fully_shard(part)
    elif kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, foreach=kind != "tp")
    data = TensorDataset(torch.randint(1024, (96, 257)))
    loader = DataLoader(data, 4, sampler=DistributedSampler(data), pin_memory=True)
    for step, (batch,) in enumerate(loader):
        batch = batch.cuda(non_blocking=True)
        tokens, labels = batch[:, :-1].clone(), batch[:, 1:].clone()
        with sequence_shards(kind, mesh, tokens, labels):
            with torch.autocast("cuda", torch.bfloat16):
                loss = F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss.detach(), dist.ReduceOp.AVG)
        print(f"step {step}: loss {loss.item():.3f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
