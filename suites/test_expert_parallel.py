"""A mixture-of-experts block exchanges its tokens twice, and fuses the work around its experts."""

import pytest

from fixtures.models.expert_parallel import expert_block


@pytest.mark.parametrize("scheduler", ["stock", "fixed"])
@pytest.mark.parametrize("world_size", [4, 8])
def test_block(fusion, sizes, on_gpu, world_size, scheduler):
    plan = fusion.run(expert_block, params=sizes, world_size=world_size, scheduler=scheduler)
    plan.assert_collectives("all_to_all", "all_to_all")
    plan.assert_fused("mean", "rsqrt")
    plan.assert_fused("silu", "mul")
    plan.assert_fused("index", "sum")  # The experts' results are weighted as they are picked up.
    if on_gpu:
        fusion.assert_golden(plan)
