"""A workload's own graph passes and meshes work, and end with its job."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from fusecheck import Case, RankError, UsageError
from fusecheck.runner import Mismatch

pytestmark = pytest.mark.starts_ranks


def swap(old, new):
    def rewrite(graph):
        for node in graph.find_nodes(
            op="call_function", target=getattr(torch.ops.aten, old).default
        ):
            node.target = getattr(torch.ops.aten, new).default
            node.meta["original_aten"] = node.target

    return rewrite


def sine(env, passes=(), options=None):
    x = torch.randn(64, device=env.device)
    return Case(lambda x: x.sin(), (x,), passes=passes, compile={"options": options})


def test_passes_run_in_order_after_the_configured_one(h100):
    config = {"post_grad_custom_post_pass": swap("sin", "cos")}
    params = {"passes": [swap("cos", "tan"), swap("tan", "exp")]}
    assert h100.run(sine, params=params, config=config).launches[0].ops == ["exp"]
    assert h100.run(sine).launches[0].ops == ["sin"]


def summed_in_place(env, passes):
    def fn(x):
        partial = x.sin()
        torch.distributed.all_reduce(partial, group=env.group)
        return partial + 1

    return Case(fn, (torch.randn(4096, device=env.device) / 4,), passes=passes)


def test_a_pass_that_changes_the_result_is_caught(cpu):
    assert cpu.run(summed_in_place, params={"passes": []}, world_size=4).matches_eager
    with pytest.raises(Mismatch):
        cpu.run(summed_in_place, params={"passes": [swap("sin", "tanh")]}, world_size=4)


def test_wrong_passes_are_named(h100):
    with pytest.raises(UsageError, match="a list of functions"):
        h100.run(sine, params={"passes": swap("sin", "cos")})
    rival = {"post_grad_custom_post_pass": swap("sin", "tan")}
    with pytest.raises(UsageError, match="would replace the Case's passes"):
        h100.run(sine, params={"passes": [swap("sin", "cos")], "options": rival})
    with pytest.raises(RankError, match="no_such_op"):
        h100.run(sine, params={"passes": [swap("sin", "no_such_op")]})


def gather_rows(env):
    mesh = init_device_mesh(env.device.type, (2, 2), mesh_dim_names=("dp", "tp"))["tp"]
    x = DTensor.from_local(torch.randn(4, 8, device=env.device), mesh, [Shard(0)])
    return (lambda x: x.sin().full_tensor()), (x,)


@pytest.mark.parametrize("target", ["h100", "cpu"])
def test_each_job_has_a_mesh_of_its_own(request, target):
    for _ in range(2):
        plan = request.getfixturevalue(target).run(gather_rows, world_size=4)
        groups = [x.group for rank in plan.ranks for x in rank.launches() if x.group]
        assert (groups[0], groups[-1]) == ([0, 1], [2, 3])


def test_a_mesh_of_fake_ranks_is_refused(h100):
    with pytest.raises(UsageError, match="give DeviceMesh its ranks as lists"):
        h100.run(lambda env: DeviceMesh("cuda", torch.arange(4).view(2, 2)), world_size=4)
