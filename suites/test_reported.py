"""Other forms of the faults that users have reported. `test_defects.py` has stock's outcomes."""

import pytest

from fixtures.defects import reported
from suites.releases import releases

pytestmark = pytest.mark.usefixtures("needs_triton")


@pytest.mark.parametrize("parts", [(0, 1), (2, 1), (1, 4)], ids=str)
def test_pools_that_share_storage_are_written_in_place(run_checked, parts):
    plan = run_checked(reported.pools_share_storage, parts=parts)
    assert plan.graphs[0].peak_bytes < 64 * 32 * 4


@pytest.mark.parametrize(
    ("workload", "params"),
    [
        (reported.slices_of_pools, {"layers": (1, 3)}),
        (reported.slices_of_pools, {"layers": (3, 0)}),
        (reported.pooled_then_flattened, {"frames": 33, "channels": 1030}),
        (reported.scatter_into_expanded, {"form": "scatter_add"}),
        (reported.scatter_into_expanded, {"form": "select_scatter"}),
        (reported.foreach_symmetrise, {"form": "flipped"}),
        (reported.pool_backward, {"form": "in_two_dimensions"}),
        (reported.pool_backward, {"form": "short_lists"}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(*list(value.values())[:1]),
)
def test_results_are_eagers(run_checked, workload, params):
    assert run_checked(workload, **params).matches_eager


def test_an_uneven_adaptive_pool_is_left_to_eager(run_checked):
    assert not run_checked(reported.uneven_adaptive_pool).graphs[0].kernels


@pytest.mark.parametrize("from_count", [False, True])
def test_the_gradient_of_a_slice_at_a_count(fusion, run_checked, from_count):
    if fusion.release in releases(last="2.9"):
        pytest.skip("Dynamo cannot trace it")
    assert len(run_checked(reported.rows_up_to_a_count, from_count=from_count).graphs) == 2


@pytest.mark.parametrize("negative", [False, True])
def test_the_gradient_of_a_slice_at_a_count_of_known_sign(fusion, run_checked, negative):
    if fusion.release in releases(last="2.9"):
        pytest.skip("Dynamo cannot trace it")
    assert len(run_checked(reported.rows_at_a_checked_count, negative=negative).graphs) == 2
