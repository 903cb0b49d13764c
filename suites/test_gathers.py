"""What follows an all-gather fuses, however the gathered rows are spelled."""

import pytest

from fixtures.defects.gathers import gather_then_matmuls, rotate_gathered_rows
from fixtures.models.layers import dynamic, randn
from fusecheck import Case
from suites.releases import releases

pytestmark = pytest.mark.usefixtures("needs_triton")
both_schedulers = pytest.mark.parametrize("scheduler", ["stock", "fixed"])

# For each case, the releases on which stock leaves the all-gather and the matmuls apart.
GATHERS = {
    "batch_of_2": ({"batch": 2}, []),
    "batch_of_1": ({}, releases("2.11")),
    "dynamic": ({"tokens": (256, 64)}, releases("2.11")),
    "training": ({"train": True}, releases("2.11")),
    "stacked": ({"form": "stacked", "batch": 3}, releases()),
    "rows": ({"form": "rows"}, releases()),
}


def assert_fused_or_explained(plan):
    phase = plan.graphs[0].phase
    try:
        plan.assert_collectives_overlapped(phase=phase)
    except AssertionError:
        if not any(miss.category == "async_tp" and miss.fixable for miss in plan.missed):
            pytest.fail(f"the miss is not explained:\n{plan}")
        raise


@pytest.mark.parametrize("case", GATHERS)
@both_schedulers
def test_async_tp(fusion, case, scheduler):
    params, defective = GATHERS[case]
    plan = fusion.run(gather_then_matmuls, params=params, world_size=4, scheduler=scheduler)
    with fusion.known_defect(
        "async TP misses an all-gather behind a view", releases=defective, when=scheduler == "stock"
    ):
        assert_fused_or_explained(plan)
    fusion.assert_golden(plan)


@pytest.mark.starts_ranks
@pytest.mark.parametrize("case", ["training", "stacked"])
def test_the_fused_gather_gives_eagers_results(cpu, case):
    params = {**GATHERS[case][0], "tokens": (8,), "hidden": 64}
    plan = cpu.run(gather_then_matmuls, params=params, world_size=2, scheduler="fixed")
    plan.assert_collectives_overlapped(phase=plan.graphs[0].phase)
    assert plan.matches_eager


@both_schedulers
def test_a_group_that_was_not_enabled(fusion, scheduler):
    if fusion.release not in releases("2.11", "2.14"):
        pytest.skip("the call is either required and documented, or not asked for")
    params = {"batch": 2, "enabled": False}
    plan = fusion.run(gather_then_matmuls, params=params, world_size=4, scheduler=scheduler)
    with fusion.known_defect(
        "async TP needs a call that is deprecated",
        releases=releases("2.11", "2.14"),
        when=scheduler == "stock",
    ):
        assert_fused_or_explained(plan)
    fusion.assert_golden(plan)


@pytest.mark.parametrize(
    ("heads", "known"),
    [("inferred", "remainder"), ("computed", "remainder"), ("inferred", "product")],
)
@both_schedulers
def test_a_rotation_of_gathered_rows(fusion, heads, known, scheduler):
    params = {"heads": heads, "known": known}
    plan = fusion.run(rotate_gathered_rows, params=params, scheduler=scheduler)
    with fusion.known_defect(
        "the head count is not cancelled", releases=releases(), when=scheduler == "stock"
    ):
        plan.assert_fused("cat", "clamp")
    fusion.assert_golden(plan)


def test_the_fused_rotation_gives_eagers_results(run_checked):
    run_checked(rotate_gathered_rows, tokens=(12, 8), width=256).assert_fused("cat", "clamp")


def test_a_quotient_that_does_vary_is_not_cancelled(run_checked):
    def workload(env):
        def fn(x):
            return x * (64 * (x.shape[0] // 4) // x.shape[0])

        first, *others = [(dynamic(randn(env, n)),) for n in (8, 7, 10)]
        return Case(fn, first, calls=others)

    assert len(run_checked(workload).graphs) == 1
