"""Work that the program put between a collective and its wait stays there."""

import pytest

from fixtures.defects.overlaps import all_reduce_beside_matmul, prefetched_weights
from suites.releases import releases


@pytest.mark.parametrize("scheduler", ["stock", "fixed"])
def test_a_matmul_beside_an_all_reduce(fusion, sizes, scheduler):
    plan = fusion.run(all_reduce_beside_matmul, params=sizes, world_size=2, scheduler=scheduler)
    with fusion.known_defect(
        "the wait comes before the matmul",
        releases=releases(last="2.11"),
        when=scheduler == "stock",
    ):
        plan.assert_overlaps("all_reduce")
    fusion.assert_golden(plan)


def test_gathers_of_the_next_layers_weight(fusion):
    fusion.run(prefetched_weights, world_size=2, scheduler="fixed").assert_overlaps("all_gather")


@pytest.mark.starts_ranks
def test_the_results_are_eagers(cpu):
    plan = cpu.run(prefetched_weights, params={"hidden": 64}, world_size=2, scheduler="fixed")
    plan.assert_overlaps("all_gather")
    assert plan.matches_eager
