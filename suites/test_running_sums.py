"""A running result over many matmuls holds no more memory than eager does."""

import pytest

from fixtures.defects.experts import expert_sum
from suites.releases import releases
from suites.targets import is_described

OUTPUT = 256 * 1024
"""The elements of one expert's output."""


@pytest.mark.parametrize("scheduler", ["stock", "fixed"])
@pytest.mark.parametrize(
    "params",
    [
        {"step": "gated"},
        {"step": "gated", "dynamic_tokens": True},
        {"step": "reversed"},
        {"step": "maximum", "experts": 12},
        {"step": "softmax"},
        {"step": "silu", "dtype": "bfloat16", "tokens": (2, 128), "experts": 6},
    ],
    ids=lambda params: "-".join(params["step"] if key == "step" else key for key in params),
)
def test_the_terms_are_not_all_alive_at_once(fusion, params, scheduler):
    plan = fusion.run(expert_sum, params=params, scheduler=scheduler)
    with fusion.known_defect(
        "the experts' outputs stay alive until one kernel at the end",
        releases=releases(),
        when=scheduler == "stock",
    ):
        # Eager holds three: the total, an expert's output, and what it makes of that output.
        assert plan.graphs[0].peak_bytes <= 3 * OUTPUT * (2 if "dtype" in params else 4)


def beside_a_large_result(env):
    case = expert_sum(env)

    def both(x, weights, gates):
        large = x.new_ones(8192, 16) @ x.new_ones(16, 4096)
        return large, case.fn(x, weights, gates)

    return both, case.args


def test_a_small_share_of_the_peak_is_not_worth_more_kernels(fusion):
    stock, fixed = (fusion.run(beside_a_large_result, scheduler=x) for x in ("stock", "fixed"))
    assert len(fixed.kernels) <= len(stock.kernels)


def test_storing_early_gives_eagers_result(fusion):
    params = {"tokens": (64,), "experts": 10}
    plan = fusion.run(expert_sum, params=params, scheduler="fixed", interpret=is_described(fusion))
    assert plan.matches_eager
    plan.assert_kernel_count(9)
