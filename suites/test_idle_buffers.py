"""A dead buffer waits for its reuse only if that leaves the peak as it is."""

import pytest
import torch

from fixtures.defects.orders import wide_layers
from suites.releases import releases

STATES = 4096 * 1024 * 2


@pytest.fixture(autouse=True)
def needs_the_fix(fusion, needs_triton):
    if fusion.release not in releases("2.9"):
        pytest.skip("this release reuses buffers without an estimate")


def frees_early(plan):
    return "idle_buffers" in plan.ranks[0].settings.fixes_that_acted


@pytest.mark.parametrize("scheduler", ["stock", "fixed"])
def test_a_wide_activation_is_freed_between_layers(fusion, scheduler):
    plan = fusion.run(wide_layers, scheduler=scheduler)
    with fusion.known_defect("it is kept", releases=releases(), when=scheduler == "stock"):
        assert plan.graphs[0].peak_bytes <= 6 * STATES
    fusion.assert_golden(plan)


def test_the_result_is_eagers(run_checked):
    assert frees_early(run_checked(wide_layers, tokens=2048, hidden=256))


def test_a_small_buffer_is_still_reused(fusion):
    assert not frees_early(fusion.run(wide_layers, params={"tokens": 96}, scheduler="fixed"))


def in_a_branch(env):
    layers, (states,) = wide_layers(env)
    return lambda flag, x: torch.cond(flag, layers, torch.neg, (x,)), (states.any(), states)


def test_a_subgraph_compiles(fusion):
    stock, fixed = (fusion.run(in_a_branch, scheduler=x) for x in ("stock", "fixed"))
    assert fixed.step.peak_bytes <= stock.step.peak_bytes
