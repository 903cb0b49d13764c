"""The cost model: its terms, its fit, and its estimates in the plans of workloads."""

import dataclasses
import gzip
import json
import statistics
from pathlib import Path

import pytest
import torch

from fixtures.corpus import everyday
from fixtures.defects.quantisers import add_norm_quant, quantise
from fusecheck.costs import model
from fusecheck.costs.work import Work
from scripts import fit_costs

COPY = Work("pointwise", 2**26, 2**26, 2**27, 2**27, vector_bytes=2**28)


def test_estimates_are_near_the_profilers_times_for_programs_outside_the_fit():
    """The corpus's part `unseen`, on an H100 with torch 2.11: each kernel's work and time."""
    sample = Path(__file__).parents[1] / "samples" / "h100_kernel_times.json.gz"
    timed = json.loads(gzip.decompress(sample.read_bytes()))
    found = [fit_costs.Sample(Work(**work), microseconds) for work, microseconds in timed]
    errors = fit_costs.errors(found, model.fitted())
    assert len(errors) > 300 and statistics.median(errors) < 0.15
    assert statistics.mean(error <= 0.35 for error in errors) > 0.8


def test_a_refit_follows_a_device_with_half_the_bandwidth():
    device, present = fit_costs.h100(), model.fitted()
    slower = {**present, "bandwidth": present["bandwidth"] / 2}
    sizes = (int(2 ** (24 + step / 8)) for step in range(40))
    works = [Work("pointwise", n, n, 2 * n, 2 * n, vector_bytes=4 * n) for n in sizes]
    found = [fit_costs.Sample(work, model.microseconds(work, device, slower)) for work in works]
    assert statistics.median(fit_costs.errors(found, present)) > 0.35
    assert statistics.median(fit_costs.errors(found, fit_costs.fit(found))) < 0.05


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
    # A miss saves nothing more once costlier ones have joined its launches.
    savings = [miss.microseconds for miss in stock.missed if miss.fixable]
    assert min(savings) >= 0 and 0 < sum(savings) < stock.microseconds


@pytest.mark.starts_ranks
def test_a_repair_that_would_be_slower_is_not_called_fixable(h100):
    plan = h100.run(everyday.conv_gelu)
    (split,) = (miss for miss in plan.missed if miss.category == "split_reduction")
    assert not split.fixable
    assert "would be slower" in split.reason


def norm_before_tiles(env, least):
    """One kernel would give each band of 128 rows to one SM, so it needs many bands."""

    def fn(x):
        return quantise(torch.rms_norm(x.flatten(0, 1).float(), [1024]), (128, 128))

    x = torch.randn(4096, 128, 1024, device=env.device, dtype=torch.bfloat16)
    torch._dynamo.mark_dynamic(x, 0, min=least, max=8192)
    return fn, (x,)


@pytest.mark.starts_ranks
@pytest.mark.parametrize(("least", "kernels"), [(256, 1), (2, 2)])
def test_a_merge_must_hold_down_to_the_least_of_a_dynamic_size(h100, least, kernels):
    plan = h100.run(norm_before_tiles, params={"least": least}, scheduler="fixed")
    plan.assert_kernel_count(kernels)
