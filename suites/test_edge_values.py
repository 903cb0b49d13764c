"""The speed fixes give eager's results for the values that are easy to get wrong."""

import pytest

from fixtures.defects import edge_values
from fixtures.defects.edge_values import masked_softmax, padded_and_changed, repeated_tokens, top_k
from suites.releases import releases

pytestmark = pytest.mark.usefixtures("needs_triton")


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"dtype": "bfloat16", "k": 8},
        {"dtype": "float16", "largest": False},
        {"in_order": False},
    ],
    ids=str,
)
def test_top_k_of_ties_infinities_and_nan(fusion, run_checked, params):
    if fusion.release in releases("2.16"):
        pytest.skip("stock decomposes a small top k, and orders ties in a way of its own")
    run_checked(top_k, **params).assert_kernel_count(0, kind="extern")


def test_a_large_k_stays_a_call(fusion):
    fusion.run(top_k, params={"k": 17}, scheduler="fixed").assert_kernel_count(1, kind="extern")


def test_an_online_sum_of_masked_rows(run_checked):
    run_checked(masked_softmax).assert_code("CHECK: fusecheck_kind")


@pytest.mark.parametrize("padding", [None, 8336])
def test_an_embedding_adds_up_repeated_tokens(run_checked, padding):
    assert run_checked(repeated_tokens, padding=padding).graphs[-1].peak_bytes < 50021 * 72 * 4


@pytest.mark.parametrize("form", ["returned", "changed"])
def test_a_pad_that_must_copy_does(run_checked, form):
    assert run_checked(padded_and_changed, form=form).graphs[0].allocations >= 3


@pytest.mark.parametrize(
    "workload",
    [
        edge_values.top_k_threshold,
        edge_values.softmax_with_a_floor,
        edge_values.index_from_halves,
        edge_values.column_maximum,
        edge_values.index_on_the_host,
        edge_values.terms_with_unbacked_strides,
    ],
    ids=lambda workload: workload.__name__,
)
def test_what_holds_under_stock_still_holds(run_checked, workload):
    assert run_checked(workload).matches_eager
