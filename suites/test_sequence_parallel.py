"""The norm and the quantisation between two matmuls are one kernel in every parallel form."""

import pytest

from fixtures.defects.seams import async_tensor_parallel, sequence_parallel, tensor_parallel

pytestmark = [
    pytest.mark.parametrize("scheduler", ["stock", "fixed"]),
    pytest.mark.parametrize("world_size", [4, 8]),
]


def assert_seam_is_one_kernel(plan):
    plan.assert_fused("mean", "clamp")
    plan.assert_kernel_count(2)  # The seam, and the quantisation before the first matmul.


def assert_stock_splits_seam_on_old_releases(fusion, plan):
    with fusion.known_defect(
        "the seam splits over `tokens // world_size` rows",
        releases=["2.8", "2.9", "2.10"],
        when=plan.scheduler == "stock" and plan.device != "cpu",
    ):
        assert_seam_is_one_kernel(plan)
    for miss in plan.missed:
        assert not miss.fixable or f"tokens // {plan.world_size} rows" in miss.reason


def test_tensor_parallel(fusion, sizes, world_size, scheduler):
    plan = fusion.run(tensor_parallel, params=sizes, world_size=world_size, scheduler=scheduler)
    assert_seam_is_one_kernel(plan)
    plan.assert_collectives("all_reduce")
    fusion.assert_golden(plan)


def test_sequence_parallel(fusion, sizes, world_size, scheduler):
    plan = fusion.run(sequence_parallel, params=sizes, world_size=world_size, scheduler=scheduler)
    assert_stock_splits_seam_on_old_releases(fusion, plan)
    plan.assert_collectives("reduce_scatter", "all_gather")
    fusion.assert_golden(plan)


@pytest.mark.parametrize("partition", [False, True], ids=["whole", "partitioned"])
def test_async_tensor_parallel(fusion, sizes, on_gpu, world_size, scheduler, partition):
    plan = fusion.run(
        async_tensor_parallel,
        params={**sizes, "wrapped": True} if partition else sizes,
        world_size=world_size,
        scheduler=scheduler,
        config={"graph_partition": partition},
    )
    assert_stock_splits_seam_on_old_releases(fusion, plan)
    assert ("def partition_" in plan.code) == (partition and on_gpu)
    plan.assert_collectives("fused_scaled_matmul_reduce_scatter", "fused_all_gather_scaled_matmul")
    fusion.assert_golden(plan)
