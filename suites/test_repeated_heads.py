"""Attention reads the heads that several queries share, without a copy for each."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from fixtures.defects.few_tokens import grouped_attention
from fixtures.models.layers import randn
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


@pytest.mark.parametrize(("backend", "queries"), [("CUDNN", 2), ("FLASH", 3), ("EFFICIENT", 1)])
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


def attend(query, keys, values, **options):
    repeated = (x.repeat_interleave(2, 1) for x in (keys, values))
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH], set_priority=True):
        return F.scaled_dot_product_attention(query, *repeated, **options)


def misaligned_cache(env, start, spare):
    def fn(query, cache, place):
        cache.index_copy_(2, place, query[:, :4])
        return attend(query, cache, cache)

    cache = randn(env, 8, 4, 16, 64 + spare)[..., start : start + 64]
    return fn, (randn(env, 8, 8, 1, 64), cache, torch.tensor([2], device=env.device))


@pytest.mark.parametrize(("start", "spare"), [(0, 1), (3, 8)], ids=["stride", "offset"])
def test_a_misaligned_cache_is_still_copied(run_checked, start, spare):
    assert shares_heads(run_checked(misaligned_cache, start=start, spare=spare))


def slice_of_a_wide_result(env):
    def fn(query, states, weight):
        keys = (states @ weight)[..., :256].unflatten(2, (4, 64)).transpose(1, 2)
        return attend(query, keys, keys)

    return fn, (randn(env, 8, 8, 1, 64), randn(env, 8, 128, 64), randn(env, 64, 4096))


def partly_repeated(env):
    def fn(query, keys):
        return attend(query, keys, keys, enable_gqa=True)

    return fn, (randn(env, 8, 8, 1, 64), randn(env, 8, 2, 16, 64))


@pytest.mark.parametrize("workload", [slice_of_a_wide_result, partly_repeated])
def test_copies_that_stay(fusion, workload):
    assert not shares_heads(fusion.run(workload, scheduler="fixed"))


def one_query(env):
    keys = randn(env, 4, 2, 16, 64)
    return F.scaled_dot_product_attention, (randn(env, 4, 2, 1, 64), keys, keys)


def test_torch_can_choose_a_backend_for_one_query(fusion):
    assert "attention" in fusion.run(one_query).launches[-1].ops[0]


def grouped_in_cudnn(env):
    def fn(query, keys):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(query, keys, keys, enable_gqa=True)

    return fn, (randn(env, 4, 8, 16, 64), randn(env, 4, 2, 16, 64))


def test_this_release_gives_cudnn_shared_heads_itself(fusion):
    assert "cudnn" in fusion.run(grouped_in_cudnn).launches[-1].ops[0]
