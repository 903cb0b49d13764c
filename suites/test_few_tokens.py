"""Matmuls of few tokens share launches with their siblings and neighbours, and equal eager."""

import pytest

from fixtures.few_tokens import feed_forward, projections
from fixtures.random_matmuls import random_matmuls
from suites.releases import releases

pytestmark = pytest.mark.usefixtures("needs_triton")
WORKLOADS = {"siblings": projections, "feed_forward": feed_forward}


def generated(plan):
    return [launch for launch in plan.launches if launch.kind == "template"]


@pytest.mark.parametrize("scheduler", ["stock", "fixed"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_launches(fusion, name, scheduler):
    plan = fusion.run(WORKLOADS[name], scheduler=scheduler)
    with fusion.known_defect(
        "a call for each weight", releases=releases(), when=scheduler == "stock"
    ):
        assert sum(launch.is_matmul for launch in plan.launches) == {"siblings": 1}.get(name, 2)
    assert "atomic" not in "".join(x.code.rpartition("@triton.jit")[2] for x in generated(plan))
    fusion.assert_golden(plan)


@pytest.mark.parametrize("tokens", [1, 23])
@pytest.mark.parametrize("weights", ["float16", "bias", "transposed", "fp8_rows", "fp8_only"])
def test_results_are_eagers(run_checked, weights, tokens):
    plan = run_checked(projections, tokens=tokens, hidden=400, widths=(272, 256), weights=weights)
    assert generated(plan) == [launch for launch in plan.launches if launch.is_matmul] != []


def test_a_gate_that_shares_its_weight(run_checked):
    plan = run_checked(feed_forward, tokens=5, hidden=512, wide=1024, is_one_weight=True)
    assert "silu" in generated(plan)[0].ops


def test_a_narrow_weight_is_split_along_its_inner_size(run_checked):
    plan = run_checked(projections, hidden=8192, widths=(256,), weights="bias")
    assert [launch.kind for launch in plan.launches] == ["template", "reduction"]


def test_a_dynamic_graph_calls_cublas_for_many_tokens(run_checked):
    plan = run_checked(feed_forward, tokens=(100, 5, 33, 32), hidden=512, wide=1024)
    many, few = ([launch.kind for launch in graph.launches] for graph in plan.graphs)
    assert "template" in few and "template" not in many and not plan.ranks[0].recompiles


@pytest.mark.parametrize("params", [{"tokens": 65}, {"hidden": 516}], ids=["many", "unaligned"])
def test_what_stays_in_cublas(fusion, params):
    assert not generated(fusion.run(projections, params=params, scheduler="fixed"))


@pytest.mark.parametrize("seed", range(4))
def test_random_neighbours(run_checked, seed):
    assert run_checked(random_matmuls, seed=seed).launches
