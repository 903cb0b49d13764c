"""A library's own ops compile, and keep their place among the collectives."""

import pytest

from fixtures.defects.custom_ops import exchange_then_all_reduce, filled_then_reshaped
from suites.releases import releases
from suites.repairs import check_results

pytestmark = [
    pytest.mark.parametrize("scheduler", ["stock", "fixed"]),
    pytest.mark.usefixtures("needs_triton"),
]


def test_a_collective_does_not_overtake_a_custom_op(fusion, scheduler):
    plan = fusion.run(exchange_then_all_reduce, world_size=4, scheduler=scheduler)
    with fusion.known_defect(
        "an all-reduce overtakes a custom collective",
        releases=releases(),
        when=scheduler == "stock",
    ):
        assert [x.ops[0] for x in plan.launches if not x.is_kernel] == ["exchange", "all_reduce_"]
    fusion.assert_golden(plan)


def test_an_op_fills_buffers_of_dynamic_size(fusion, scheduler):
    defect, failing = "a buffer is copied onto itself", releases(last="2.11")
    check_results(fusion, filled_then_reshaped, {}, scheduler, defect, failing, raises="KeyError")
