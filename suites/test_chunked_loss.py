"""A projection with its loss never holds all the logits, and gives eager's loss and gradients."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from fixtures.defects.losses import projection_loss, sharded_projection_loss
from fusecheck import Case
from fusecheck.common.patches import Patches
from suites.releases import releases

SMALL = {"tokens": 100, "hidden": 8, "vocabulary": 200}
LOGITS = 16384 * 151936 * 2


@pytest.fixture(autouse=True)
def needs_the_fix(fusion, needs_triton):
    if fusion.release not in releases("2.11"):
        pytest.skip("the fix needs torch 2.11")


def in_small_chunks(workload):
    """The interpreter would take minutes over chunks of the real size."""

    def backend(module, inputs, **options):
        from torch._inductor.compile_fx import compile_fx

        from fusecheck.scheduler.chunking import chunked_loss

        with Patches() as patches:
            patches.replace(chunked_loss, "ROWS", 32)
            patches.replace(chunked_loss, "LEAST_BYTES", 0)
            return compile_fx(module, inputs)

    return lambda env, **x: dataclasses.replace(workload(env, **x), compile={"backend": backend})


def is_chunked(plan):
    return "chunked_loss" in plan.ranks[0].settings.fixes_that_acted


@pytest.mark.parametrize("scheduler", ["stock", "fixed"])
def test_the_logits_are_never_whole(fusion, scheduler):
    plan = fusion.run(projection_loss, scheduler=scheduler)
    with fusion.known_defect("all logits are held", releases=releases(), when=scheduler == "stock"):
        assert max(graph.peak_bytes for graph in plan.graphs) < 0.42 * LOGITS
    fusion.assert_golden(plan)


@pytest.mark.parametrize(
    "params",
    [
        *({"form": x} for x in ("bias", "tied", "smoothing", "soft_cap", "z_loss", "gathered")),
        {"dtype": "float32"},
        {"trains": False},
        {"tokens": (100, 90, 202)},
    ],
    ids=lambda params: str(*params.values()),
)
def test_results_are_eagers(run_checked, params):
    plan = run_checked(in_small_chunks(projection_loss), **SMALL | params)
    assert is_chunked(plan) and not plan.ranks[0].recompiles


def test_too_few_tokens_are_compiled_again(run_checked):
    plan = run_checked(in_small_chunks(projection_loss), **SMALL | {"tokens": (100, 10)})
    assert is_chunked(plan) and len(plan.ranks[0].recompiles) == 1


@pytest.mark.parametrize(
    "params",
    [
        *({"form": x} for x in ("returned", "squared", "dropout")),
        *({"dtype": "float16"}, {"hidden": 48}, {"vocabulary": 24}),
    ],
    ids=lambda params: str(*params.values()),
)
def test_what_stays_whole(fusion, params):
    workload = in_small_chunks(projection_loss)
    assert not is_chunked(fusion.run(workload, params=SMALL | params, scheduler="fixed"))


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient.clamp(-1e-3, 1e-3))


def edge_case(env, form):
    def fn(states, weight, bias, labels, kept):
        logits = F.linear(states, weight, bias)
        if form == "kept":
            kept.copy_(logits.detach())
        loss = F.cross_entropy(
            Clipped.apply(logits) if form == "clipped" else logits, labels, reduction="sum"
        )
        if form == "bias_update":
            bias.neg_()
        return loss

    states, weight = (torch.randn(x, 8, device=env.device, requires_grad=True) for x in (100, 200))
    bias, kept = (torch.randn(x, device=env.device) for x in (200, (100, 200)))
    labels = torch.full((100,), -100 if form == "all_ignored" else 3, device=env.device)
    return Case(fn, (states, weight, bias, labels, kept))


@pytest.mark.parametrize("form", ["all_ignored", "clipped", "kept", "bias_update"])
def test_a_clipped_gradient_and_writes_stay_whole(run_checked, form):
    assert is_chunked(run_checked(in_small_chunks(edge_case), form=form)) == (form == "all_ignored")


def test_a_sharded_vocabulary_as_wide_as_the_hidden_size(fusion):
    params = {"tokens": 32768, "hidden": 4096, "share": 4096}
    options = {"world_size": 2, "scheduler": "fixed", "ranks_may_differ": True}
    plan = fusion.run(sharded_projection_loss, params=params, **options)
    assert is_chunked(plan) and not any(x.is_matmul for x in plan.graphs[-1].launches)


def test_a_sharded_vocabulary(fusion):
    stock, fixed = (
        fusion.run(sharded_projection_loss, world_size=4, scheduler=x, ranks_may_differ=True)
        for x in ("stock", "fixed")
    )
    assert fixed.graphs[0].peak_bytes < 0.5 * max(graph.peak_bytes for graph in stock.graphs)
    assert sum(launch.kind == "collective" for launch in fixed.launches) == 2 * 4 + 1
