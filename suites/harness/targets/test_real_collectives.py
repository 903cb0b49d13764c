"""On real gloo ranks, each parallel form gives eager's results and the unsharded model's."""

import pytest

from fixtures.defects.seams import async_tensor_parallel, sequence_parallel, tensor_parallel
from suites.extended import sampled

pytestmark = pytest.mark.starts_ranks


@pytest.mark.parametrize("unsharded", [False, True], ids=["eager", "unsharded"])
@pytest.mark.parametrize("form", [tensor_parallel, sequence_parallel, async_tensor_parallel])
@pytest.mark.parametrize("world_size", sampled([4, 8], 4))
def test_results(cpu, world_size, form, unsharded):
    params = {"hidden": 512, "tokens": (128, 48), "unsharded": unsharded}
    plan = cpu.run(form, params=params, world_size=world_size, scheduler="fixed")
    assert plan.matches_eager
    assert len(plan.ranks) == world_size
    assert plan.ranks_agree
