"""A rank whose GPU is behind does not wipe the signal that a peer has sent it."""

import pytest
import torch

pytestmark = pytest.mark.starts_ranks


def late_allocation(env, unpatched=False):
    from torch._C._distributed_c10d import _SymmetricMemory

    allocate = _SymmetricMemory.empty_strided_p2p
    allocate = allocate.__wrapped__ if unpatched else allocate
    if env.rank == 1:
        torch.cuda._sleep(4_000_000_000)  # About two seconds, behind which the memset queues.
    tensor = allocate((64,), (1,), torch.uint8, env.device, env.group.group_name)
    memory = _SymmetricMemory.rendezvous(tensor)
    if env.rank == 0:
        memory.put_signal(1)
    torch.cuda.synchronize()
    torch.distributed.barrier()
    assert env.rank == 0 or memory.get_signal_pad(1).view(torch.int32).any(), "the signal is lost"
    return torch.sin, (torch.ones(8, device=env.device),)


def test_a_late_memset_does_not_wipe_a_signal(fusion):
    if fusion.target != "cuda":
        pytest.skip("needs a GPU")
    assert fusion.run(late_allocation, world_size=2).matches_eager
    with fusion.known_defect("a late memset", releases=["2.11"], raises="the signal is lost"):
        fusion.run(late_allocation, world_size=2, params={"unpatched": fusion.release == "2.11"})
