"""Of the orders that Inductor considers, the one that really holds least memory is run."""

import pytest

from fixtures.corpus.hard_pieces import checkpointed_twice
from fixtures.defects.costly_merges import norm_between_linears
from fixtures.defects.orders import (
    cache_after_attention,
    late_reader,
    only_a_view,
    scaled_by_item,
    update_after_top_k,
)
from suites.releases import releases

pytestmark = pytest.mark.usefixtures("needs_triton")
HIDDEN = 1024 * 512 * 4


@pytest.mark.parametrize("scheduler", ["stock", "fixed"])
def test_a_buffer_is_freed_before_others_are_made(fusion, scheduler):
    plan = fusion.run(late_reader, scheduler=scheduler)
    defect = "the hidden states stay alive beside keys and values"
    with fusion.known_defect(defect, releases=releases(), when=scheduler == "stock"):
        assert plan.graphs[0].peak_bytes < 3 * HIDDEN
    fusion.assert_golden(plan)


@pytest.mark.parametrize("scheduler", ["stock", "fixed"])
def test_recomputed_activations_are_not_held_for_the_end(fusion, scheduler):
    plan = fusion.run(checkpointed_twice, params={"blocks": 3}, scheduler=scheduler)
    defect, wide = "the weights' gradients all come last", 8192 * 4096 * 2
    with fusion.known_defect(defect, releases=releases(), when=scheduler == "stock"):
        assert plan.graphs[-1].peak_bytes < 6 * wide


def test_the_other_order_gives_eagers_result(run_checked):
    assert run_checked(late_reader).graphs[0].peak_bytes < 3 * HIDDEN


def test_a_merged_backward_frees_a_saved_input_as_early_as_stocks(fusion):
    stock, fixed = (
        fusion.run(norm_between_linears, scheduler=x, measure_memory=True).ranks[0]
        for x in ("stock", "fixed")
    )
    assert fixed.compiled_peak_bytes < 1.05 * stock.compiled_peak_bytes


@pytest.mark.parametrize(
    "workload", [only_a_view, cache_after_attention, update_after_top_k, scaled_by_item]
)
def test_graphs_without_kernels_or_with_ordering_edges_compile(run_checked, workload):
    assert len(run_checked(workload).graphs) == 1
