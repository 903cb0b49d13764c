"""A norm or an activation and the quantisation after it are one kernel, with one read."""

import pytest
import torch

from fixtures.defects.quantisers import (
    add_norm_quant,
    dynamic_tiles,
    norm_mxfp8,
    qk_norm_rope,
    quant_alone,
    respelled_quant,
    silu_mul_quant,
    silu_quant_matmul,
)
from suites.releases import releases

pytestmark = pytest.mark.usefixtures("needs_triton")
both_schedulers = pytest.mark.parametrize("scheduler", ["stock", "fixed"])

# The workload, its arguments, the kernels that are enough, and the releases that make more.
KINDS = {
    "norm_groups": (add_norm_quant, {"scales": 128}, 1, releases()),
    "norm_transposed": (add_norm_quant, {"scales": 32, "transposed": True}, 1, releases()),
    "norm_tiles": (
        add_norm_quant,
        {"scales": (128, 128), "rows": 16384, "hidden": 1024},
        1,
        releases(),
    ),
    "norm_columns": (
        add_norm_quant,
        {"scales": (32, 1), "rows": 4096, "hidden": 2048},
        1,
        releases(),
    ),
    "silu_tiles": (silu_mul_quant, {"scales": (128, 128)}, 1, releases()),
    "silu_columns": (silu_mul_quant, {"scales": (128, 1)}, 1, releases()),
    "dynamic_tiles": (dynamic_tiles, {}, 1, releases()),
    "mxfp8": (norm_mxfp8, {}, 1, releases(last="2.14")),
    "before_matmul": (silu_quant_matmul, {}, 1, releases(last="2.13")),
    "column_major": (quant_alone, {}, 1, releases()),
    "rope": (qk_norm_rope, {}, 2, releases(last="2.13")),
}


def loops(plan):
    return sum(kernel.code.count("\n    for ") for kernel in plan.kernels)


@both_schedulers
@pytest.mark.parametrize("kind", KINDS)
def test_kernel_count(fusion, kind, scheduler):
    workload, params, enough, failing = KINDS[kind]
    plan = fusion.run(workload, params=params, scheduler=scheduler)
    with fusion.known_defect("each step is a kernel", releases=failing, when=scheduler == "stock"):
        assert plan.kernel_count <= enough
    fusion.assert_golden(plan)


@both_schedulers
@pytest.mark.parametrize("workload", [add_norm_quant, silu_mul_quant], ids=["norm", "silu"])
def test_a_per_token_scale_reads_the_row_once(fusion, workload, scheduler):
    plan = fusion.run(workload, params={"hidden": 7168}, scheduler=scheduler)
    plan.assert_kernel_count(1)
    with fusion.known_defect(
        "each pass reads the row", releases=releases(), when=scheduler == "stock"
    ):
        assert loops(plan) == 0
    fusion.assert_golden(plan)


@pytest.mark.parametrize(
    "form", ["flat", "repeated", "strided", "swizzled", "two_levels", "also_plain"]
)
def test_casts_and_reshapes_may_be_anywhere(fusion, run_checked, form):
    rows = 128 if form == "swizzled" else 3
    plan = run_checked(respelled_quant, form=form, rows=rows, hidden=384)
    plan.assert_kernel_count(1)
    plan.assert_fused("mean", "amax")


@pytest.mark.parametrize(
    ("workload", "params"),
    [
        (add_norm_quant, {"rows": 1, "hidden": 5120, "scales": 128}),
        (add_norm_quant, {"rows": 3, "hidden": 1031, "scales": "token"}),
        (add_norm_quant, {"rows": 5, "hidden": 1155, "scales": 33, "norm": "layer"}),
        (add_norm_quant, {"rows": 7, "hidden": 96, "scales": 32, "in_place": True}),
        (
            add_norm_quant,
            {"rows": 5, "hidden": 96, "scales": 32, "dynamic_rows": True, "transposed": True},
        ),
        (add_norm_quant, {"rows": 24, "hidden": 36, "scales": (12, 9)}),
        (silu_mul_quant, {"rows": 1, "hidden": 3001, "scales": "token"}),
        (silu_mul_quant, {"rows": 33, "hidden": 50, "scales": (11, 1)}),
        (silu_mul_quant, {"rows": 20, "hidden": 72, "scales": (10, 24), "transposed": True}),
        (norm_mxfp8, {"rows": 3, "hidden": 160}),
    ],
    ids=lambda x: "-".join(map(str, x.values())) if isinstance(x, dict) else x.__name__,
)
def test_odd_sizes_match_eager(run_checked, workload, params):
    plan = run_checked(workload, **params)
    plan.assert_kernel_count(1)
    plan.assert_code("CHECK: fusecheck_kind")


@pytest.mark.parametrize(
    ("scales", "transposed"), [((12, 1), False), ((12, 9), True)], ids=["columns", "tiles"]
)
def test_tiles_follow_a_dynamic_row_count(run_checked, scales, transposed):
    plan = run_checked(
        dynamic_tiles, rows=(36, 24, 84), hidden=36, scales=scales, transposed=transposed
    )
    plan.assert_kernel_count(1)
    assert not plan.ranks[0].recompiles


def test_a_row_count_that_happens_to_divide_is_not_taken_to(run_checked):
    plan = run_checked(dynamic_tiles, rows=(36, 41), hidden=36, scales=(12, 9), drop_rest=True)
    assert not plan.ranks[0].recompiles


@pytest.mark.parametrize("form", ["halves", "rotate_half", "pairs", "cache"])
def test_each_rotation_shares_its_norms_kernel(run_checked, form):
    plan = run_checked(qk_norm_rope, rows=5, q_heads=6, kv_heads=3, head_dim=80, form=form)
    plan.assert_kernel_count(1, kind="combo")  # Of q's and k's.
    plan.assert_kernel_count(1)


def test_a_row_too_wide_for_registers_is_looped_over(fusion):
    if fusion.release == "2.14":
        pytest.skip("stock's two kernels move no more than the loop would")
    params = {"rows": 512, "hidden": 65536 + 128, "scales": 128}
    plan = fusion.run(add_norm_quant, params=params, scheduler="fixed", compile_kernels=True)
    plan.assert_kernel_count(1)
    assert (loops(plan), plan.kernels[0].spills) == (2, 0)


@pytest.mark.parametrize("hidden", [4096, 16384, 28672])
def test_a_held_row_does_not_spill(fusion, hidden):
    params = {"rows": 512, "hidden": hidden}
    plan = fusion.run(silu_mul_quant, params=params, scheduler="fixed", compile_kernels=True)
    assert (loops(plan), plan.kernels[0].spills) == (0, 0)


def test_a_norm_stays_out_of_tiles_that_would_idle_the_gpu(fusion):
    """Sixteen bands of 128 rows would be sixteen programs."""
    plan = fusion.run(add_norm_quant, params={"scales": (128, 128)}, scheduler="fixed")
    plan.assert_not_fused("mean", "amax")
    plan.assert_fused("amax", "div")


def test_a_small_matrix_is_not_left_to_one_program(run_checked):
    """It fits in one block, but that would take five times as long as stock's four kernels."""

    def workload(env):
        def fn(x):
            y = x.tanh().softmax(-1)
            return y, y[:, :12] * 2, y.sigmoid().sum(0), x.sin()

        return fn, [torch.randn(390, 24, device=env.device)]

    assert run_checked(workload).kernel_count > 1
