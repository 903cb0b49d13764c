"""Fixes for correctness and memory leave the code alone where stock is already right."""

import re

import pytest

from fixtures.defects.combos import independent_ops
from fixtures.defects.costly_merges import overlapping_max_pool
from fixtures.defects.experts import expert_sum
from fixtures.defects.inplace import copy_then_overwrite, kv_pool_write
from fixtures.defects.norm_backwards import both_sums, rms_norm
from suites.repairs import under

CASES = {
    "combo": (independent_ops, {"places": "dddd"}),
    "needless_copy": (copy_then_overwrite, {"form": "needless"}),
    "copy_within_rows": (copy_then_overwrite, {"form": "apart"}),
    "direct_scatter": (kv_pool_write, {"form": "direct", "dtype": "bfloat16"}),
    "few_experts": (expert_sum, {"experts": 3}),
    "column_sums": (both_sums, {"form": "pair"}),
    "norm_backward": (rms_norm, {"rows": 16385, "columns": 512}),
    "loop_that_could_be_cut_in_three": (
        overlapping_max_pool,
        {"batch": 128, "channels": 16, "side": 128},
    ),
}


def code(plan):
    return [re.sub(r"#.*", "", graph.code) for graph in plan.graphs]


@pytest.mark.parametrize("case", CASES)
def test_the_code_is_stocks(fusion, on_gpu, case):
    if (case, fusion.release) == ("norm_backward", "2.10"):
        pytest.skip("stock leaves the gain's gradient in float32")
    workload, params = CASES[case]
    config = {"combo_kernels": on_gpu and case == "combo"}
    stock, fixed = (
        fusion.run(under(scheduler, workload), params=params, config=config, scheduler=scheduler)
        for scheduler in ("stock", "fixed")
    )
    assert code(fixed) == code(stock)
