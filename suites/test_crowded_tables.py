"""Many terms for each entry of a small table are spread over copies of it."""

import pytest
import torch

from fixtures.corpus.hard_pieces import bucketed_bias, crowded_table
from fixtures.models.layers import dynamic
from suites.releases import releases

pytestmark = pytest.mark.usefixtures("needs_triton")


def is_spread(plan):
    return "crowded_atomics" in plan.ranks[0].settings.fixes_that_acted


@pytest.mark.parametrize("scheduler", ["stock", "fixed"])
def test_a_position_bias(fusion, scheduler):
    plan = fusion.run(bucketed_bias, scheduler=scheduler)
    zeros = next(x for x in plan.graphs[-1].kernels if x.kind == "pointwise")
    terms_per_address = 8 * 512 * 512 // int(zeros.size)
    with fusion.known_defect("atomics collide", releases=releases(), when=scheduler == "stock"):
        assert terms_per_address <= 256
    fusion.assert_golden(plan)


@pytest.mark.parametrize(
    "params",
    [{"terms": (7001, 5, 9000)}, {"terms": (7001,), "form": "pairs", "dtype": "float16"}],
    ids=["dynamic", "pairs"],
)
def test_results_are_eagers(run_checked, params):
    assert is_spread(run_checked(crowded_table, **params))


@pytest.mark.parametrize(
    "params", [{"terms": (6000,)}, {"form": "columns"}], ids=["few", "columns"]
)
def test_what_stays_stocks(fusion, params):
    assert not is_spread(fusion.run(crowded_table, params=params, scheduler="fixed"))


def segment_sums(env):
    def fn(like, index, values):
        return torch.zeros_like(like).index_put((index,), values, accumulate=True)

    like, values = (torch.randn(rows, 64, device=env.device) for rows in (16, 65536))
    return fn, (dynamic(like), torch.randint(16, (65536,), device=env.device), values)


def test_a_table_that_may_grow_gets_no_copies(fusion):
    stock, fixed = (fusion.run(segment_sums, scheduler=x).graphs[0] for x in ("stock", "fixed"))
    assert fixed.peak_bytes == stock.peak_bytes
