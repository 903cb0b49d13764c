"""The cost model, against an H100's timings and in the plans of workloads."""

import dataclasses
import json
import statistics
from pathlib import Path

import pytest

from fixtures import everyday
from fixtures.quantisers import add_norm_quant
from fusecheck.scheduler.cost import model
from fusecheck.scheduler.cost.work import Work
from scripts import fit_costs

HELD_OUT = Path(__file__).parents[1] / "samples" / "held_out_h100.json"
COPY = Work("pointwise", 2**26, 2**26, 2**27, 2**27, vector_bytes=2**28)


def test_kernels_outside_the_fit_are_estimated_well():
    found = [
        fit_costs.Sample(Work(**work), time) for work, time in json.loads(HELD_OUT.read_bytes())
    ]
    errors = fit_costs.errors(found, model.fitted())
    assert statistics.median(errors) <= 0.15
    assert statistics.quantiles(errors, n=10)[-1] <= 0.35


@pytest.mark.parametrize(
    "worse",
    [
        {"transposed": 2**27},
        {"scalars": 2**27, "scattered": 2**26},
        {"ops": {"erf": 2**28}},
        {"ops": {"dynamic_div": 2**28}},
        {"kind": "rows", "rows": 8},
        {"kind": "rows", "rows": 512, "reread": 2**27},
    ],
    ids=str,
)
def test_what_makes_a_kernel_slower_than_a_copy(worse):
    device = fit_costs.h100()
    slower = model.microseconds(dataclasses.replace(COPY, **worse), device)
    assert slower > 1.2 * model.microseconds(COPY, device)


@pytest.mark.starts_ranks
def test_a_split_costs_time_and_its_repair_saves_it(h100):
    stock, fixed = (
        h100.run(add_norm_quant, params={"scales": 128}, scheduler=x) for x in ("stock", "fixed")
    )
    fixed.assert_time_within(stock, 0.7)
    with pytest.raises(AssertionError, match="estimated"):
        stock.assert_time_within(fixed, 1.02)
    assert all(miss.microseconds > 0 for miss in stock.missed if miss.fixable)


@pytest.mark.starts_ranks
def test_a_repair_that_would_be_slower_is_not_called_fixable(h100):
    plan = h100.run(everyday.conv_gelu)
    (split,) = (miss for miss in plan.missed if miss.category == "split_reduction")
    assert not split.fixable
    assert "would be slower" in split.reason
