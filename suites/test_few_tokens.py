"""Matmuls of few tokens share launches with their siblings and neighbours, and equal eager."""

import pytest
import torch
import torch.nn.functional as F

from fixtures.defects.few_tokens import feed_forward, projections
from fixtures.generators.random_matmuls import random_matmuls
from fixtures.models.layers import dynamic, randn
from fusecheck import Case
from fusecheck.outputcode.importer import import_plan
from fusecheck.report.diff import diff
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


@pytest.mark.parametrize("is_lone", [True, False])
@pytest.mark.parametrize("weights", ["float16", "bias", "transposed", "fp8_rows", "fp8_only"])
def test_results_are_eagers(run_checked, weights, is_lone):
    tokens = 1 if is_lone else 13 if weights == "fp8_rows" else 23
    plan = run_checked(projections, tokens=tokens, hidden=400, widths=(272, 256), weights=weights)
    assert generated(plan)


def test_a_gate_that_shares_its_weight(run_checked):
    plan = run_checked(feed_forward, tokens=5, hidden=512, wide=1024, is_one_weight=True)
    assert "silu" in generated(plan)[0].ops


def one_token_in_two_views(env):
    def fn(states, first, second):
        normed = F.rms_norm(states, (512,))
        return F.linear(normed, first), F.linear(normed, second)

    return fn, (randn(env, 1, 1, 512), *(randn(env, 512, 512) / 32 for _ in range(2)))


def test_siblings_share_a_launch_whatever_stride_a_lone_token_has(run_checked):
    assert [launch.kind for launch in run_checked(one_token_in_two_views).launches] == ["template"]


def test_a_narrow_weight_is_split_along_its_inner_size(run_checked):
    plan = run_checked(projections, hidden=8192, widths=(256,), weights="bias")
    assert [launch.kind for launch in plan.launches] == ["template", "reduction"]


def test_a_dynamic_graph_calls_cublas_for_many_tokens(run_checked):
    plan = run_checked(feed_forward, tokens=(100, 5, 33, 32), hidden=512, wide=1024)
    (graph,) = plan.graphs
    assert "<= 32:" in graph.code and not generated(graph) and not plan.ranks[0].recompiles


def fp8_beside_bf16(env, is_fp8_first):
    def fn(x, narrow, wide, scale):
        def in_fp8(x):
            return torch._scaled_mm(x.to(narrow.dtype), narrow.t(), scale, scale, out_dtype=x.dtype)

        def in_bf16(x):
            return x + F.silu(F.linear(x, wide))

        return in_bf16(in_fp8(x)) if is_fp8_first else in_fp8(in_bf16(x))

    weights = randn(env, 4096, 4096).to(torch.float8_e4m3fn), randn(env, 4096, 4096)
    rest = *weights, torch.ones((), device=env.device)
    warm_up, step = ([dynamic(randn(env, tokens, 4096)), *rest] for tokens in (24, 9))
    return Case(fn, step, warm_up=[warm_up])


@pytest.mark.parametrize("is_fp8_first", [True, False])
def test_fp8_and_bf16_matmuls_share_the_lower_bound(fusion, is_fp8_first):
    plan = fusion.run(fp8_beside_bf16, params={"is_fp8_first": is_fp8_first}, scheduler="fixed")
    assert len(generated(plan)) == 2 and "<= 16:" in plan.code and "<= 32:" not in plan.code


def warmed_up_on_many_tokens(env):
    case = feed_forward(env, tokens=(100, 5), hidden=512, wide=1024)
    return Case(case.fn, case.calls[0], warm_up=[case.args])


def test_a_plan_has_the_side_that_its_step_runs(fusion):
    stock, fixed = (fusion.run(warmed_up_on_many_tokens, scheduler=x) for x in ("stock", "fixed"))
    assert [graph.calls for graph in fixed.graphs] == [1] and generated(fixed)
    assert not diff(stock, fixed).regressed


def neighbours(env, form, tokens=(5, 40)):
    def fn(x, residual, weight, other):
        if form == "overwritten_residual":
            result = torch.addmm(2 * residual, x, other.t())
            residual.copy_(F.linear(x, weight))
            return result
        if form == "overwritten_input":
            result = F.linear(x, weight).relu()
            x.zero_()
            return result
        if form == "reused_buffer":
            gate, up = F.linear(x * other[0], torch.cat([weight, other])).chunk(2, -1)
            return F.silu(gate) * up
        return F.linear(x, weight).relu() + residual

    weights = [randn(env, 256, 256) / 16 for _ in range(2)]
    mark = dynamic if len(tokens) > 1 else torch.clone
    first, *others = (
        [mark(randn(env, n, 256)), mark(randn(env, n, 256)), *weights] for n in tokens
    )
    return Case(fn, first, calls=others)


def test_a_sibling_does_not_overwrite_what_another_reads(run_checked):
    assert generated(run_checked(neighbours, form="overwritten_residual", tokens=(5,)))


@pytest.mark.parametrize("form", ["overwritten_input", "reused_buffer", "shared_size"])
def test_both_sides_of_the_branch(run_checked, form):
    assert generated(run_checked(neighbours, form=form))


@pytest.mark.parametrize("tokens", [5, 4000])
def test_only_the_side_that_runs_is_counted(fusion, tokens, tmp_path):
    params = {"tokens": (tokens, tokens), "hidden": 512, "wide": 1024}
    stock, fixed = (
        fusion.run(feed_forward, params=params, scheduler=x).graphs[0] for x in ("stock", "fixed")
    )
    assert fixed.peak_bytes <= stock.peak_bytes or generated(fixed)
    (log := tmp_path / "output_code.py").write_text(fixed.code)
    assert [x.kind for x in import_plan(log).launches] == [x.kind for x in fixed.launches]


@pytest.mark.parametrize(
    "params",
    [{"tokens": 65}, {"hidden": 516}, {"tokens": 17, "weights": "fp8"}],
    ids=["many", "unaligned", "fp8"],
)
def test_what_stays_in_cublas(fusion, params):
    assert not generated(fusion.run(projections, params=params, scheduler="fixed"))


@pytest.mark.parametrize("seed", range(4))
def test_random_neighbours(run_checked, seed):
    assert run_checked(random_matmuls, seed=seed).launches
