"""What scripts do around their models. Each assertion also holds on a real GPU."""

import copy
import os

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint


@triton.jit
def fill_ones(out, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, 1, at < count)


def known_values():
    lengths = torch.tensor([3, 1, 4], device="cuda")
    offsets = torch.zeros(4, dtype=torch.int64, device="cuda")
    offsets[1:] = lengths.cumsum(0)
    assert offsets.tolist() == [0, 3, 4, 8]
    assert torch.randn(8, 2, device="cuda")[torch.arange(8).cuda() < 5].shape == (5, 2)
    assert torch.arange(3, device="cuda").repeat_interleave(lengths).unique().numel() == 3
    assert f"{torch.full((), 0.25, device='cuda') * 2:.1f}" == "0.5"
    assert lengths.cpu().numpy().sum() == 8
    assert torch.equal(lengths, copy.deepcopy(lengths))


def invented_values():
    logits = torch.randn(512, 512, device="cuda", generator=torch.Generator("cuda"))
    assert torch.isfinite(logits).all() and not logits.isnan().any()  # invented
    flags = torch.zeros(4, dtype=torch.int32, device="cuda")
    fill_ones[(1,)](flags, 4, BLOCK=4)
    assert flags.tolist() == [1, 1, 1, 1]  # invented


def ranks():
    rank, name = dist.get_rank(), [f"run-{os.getpid()}"]
    if rank == 0:
        with open("prepared", "w") as file:
            file.write(name[0])
    dist.barrier()
    dist.broadcast_object_list(name)
    with open("prepared") as file:
        assert file.read() == name[0]
    assert torch.empty(1, device="cuda").device.index == int(os.environ["LOCAL_RANK"])
    steps = torch.tensor(40, device="cuda")
    dist.all_reduce(steps, dist.ReduceOp.MIN)
    assert steps.item() == 40  # invented


def streams():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in "ab")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    start.record()
    with torch.cuda.stream(side):
        torch.empty(8, pin_memory=True).to("cuda", non_blocking=True).record_stream(side)
    end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) >= 0 and torch.cuda.max_memory_allocated() >= 0


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(128, 3 * 128)
        self.mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 256, 256, "cuda")

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        return flex_attention(q, k, v, block_mask=self.mask)


def train():
    model = Attention().cuda()
    start = f"start-{dist.get_rank()}.pt"
    torch.save(nn.Linear(128, 3 * 128).state_dict(), start)
    model.qkv.load_state_dict(torch.load(start, map_location="cuda"))
    average = copy.deepcopy(model.qkv)
    assert isinstance(average.weight, nn.Parameter) and average.weight.is_cuda
    step = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False).square().mean())
    optimizers = [torch.optim.AdamW([each], fused=each.dim() == 2) for each in model.parameters()]
    scaler = torch.amp.GradScaler()
    for _ in range(2):
        for _ in range(4):
            with torch.autocast("cuda"):
                loss = step(torch.randn(2, 256, 128, device="cuda"))
            scaler.scale(loss).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
    state = {name: x.cpu() for name, x in model.state_dict().items()}  # invented
    torch.save(state, "trained.pt")


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    for part in (known_values, invented_values, ranks, streams, train):
        part()
    dist.destroy_process_group()
