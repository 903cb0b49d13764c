"""Estimated times in assertions, differences and reports, on plans built by hand."""

import pytest

from fusecheck import Launch, Plan, UsageError
from suites.harness.plans import fused, split


def timed(plan, *microseconds):
    for launch, time in zip(plan.launches, microseconds, strict=True):
        launch.microseconds, launch.dtypes, launch.passes, launch.access = time, ["bfloat16"], 1, []
    return plan


def test_a_step_counts_each_call_of_a_graph():
    plan = timed(split(), 30, 20)
    plan.graphs[0].calls = 3
    assert plan.microseconds == 150


def test_a_limit_on_time():
    fast, slow = timed(fused(), 40), timed(split(), 30, 20)
    fast.assert_time_within(slow, 0.8)
    with pytest.raises(AssertionError, match=r"estimated 50\.0 microseconds.*1\.02 times.*40\.0"):
        slow.assert_time_within(fast, 1.02)


def test_work_that_moves_into_a_call_is_not_free():
    moved = timed(fused(), 1)
    moved.graphs[0].launches.append(Launch("extern", ["topk"], 10, "8", dtypes=["float32"]))
    with pytest.raises(AssertionError, match="whose time is not counted"):
        moved.assert_time_within(timed(fused(), 40), 1.02)


@pytest.mark.parametrize(
    ("other", "factor", "message"),
    [
        (fused(), 1.02, "has estimated times"),
        (40, 1.02, "another Plan"),
        (timed(fused(), 40), float("nan"), "above 0"),
    ],
)
def test_a_check_that_cannot_look_does_not_pass(other, factor, message):
    with pytest.raises(UsageError, match=message):
        timed(fused(), 40).assert_time_within(other, factor)


def test_estimates_are_saved_but_stay_out_of_golden_files():
    plan = timed(fused(), 40)
    assert Plan.from_json(plan.to_json()).microseconds == 40
    assert str(plan) == str(timed(fused(), 77))
