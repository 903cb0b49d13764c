"""Attention reads the heads that several queries share, without a copy for each."""

import pytest

from fixtures.defects.few_tokens import grouped_attention
from fixtures.generators.random_attention import random_attention
from suites.releases import releases

pytestmark = pytest.mark.usefixtures("needs_triton")
CACHE_BYTES = 2 * 4 * 8 * 2048 * 128 * 2


def shares_heads(plan):
    return "repeated_heads" in plan.ranks[0].settings.fixes_that_acted


@pytest.mark.parametrize("scheduler", ["stock", "fixed"])
@pytest.mark.parametrize("backend", ["FLASH", "EFFICIENT"])
def test_the_cache_is_not_copied(fusion, backend, scheduler):
    plan = fusion.run(grouped_attention, params={"backend": backend}, scheduler=scheduler)
    with fusion.known_defect("four copies", releases=releases(), when=scheduler == "stock"):
        assert plan.graphs[0].peak_bytes < 1.1 * CACHE_BYTES
    fusion.assert_golden(plan)


@pytest.mark.parametrize(("backend", "queries"), [("CUDNN", 1), ("FLASH", 3), ("EFFICIENT", 1)])
def test_results_are_eagers(run_checked, backend, queries):
    assert shares_heads(
        run_checked(grouped_attention, backend=backend, queries=queries, context=21)
    )


@pytest.mark.parametrize(
    "params",
    [{"backend": "EFFICIENT", "queries": 2}, {"backend": "FLASH", "trains": True}],
    ids=["several_queries", "training"],
)
def test_what_stays_stocks(fusion, params):
    assert not shares_heads(fusion.run(grouped_attention, params=params, scheduler="fixed"))


@pytest.mark.parametrize("seed", range(4))
def test_random_attention(run_checked, seed):
    run_checked(random_attention, seed=seed)
