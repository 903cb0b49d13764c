"""A norm's backward reads its inputs once, whatever their shape."""

import pytest

from fixtures.corpus.row_reductions import everyday
from fixtures.defects.norm_backwards import both_sums, modulation_table, norm_backward, rms_norm
from suites.releases import releases

pytestmark = pytest.mark.usefixtures("needs_triton")

# The arguments, and the releases whose stock scheduler reads the inputs twice.
SHAPES = {
    "shard": ({"rows": 2048, "columns": 8192}, releases()),
    "square": ({"rows": 4096, "columns": 4096}, releases(last="2.14")),
    "layer_residual": (
        {"rows": 1024, "columns": 5120, "norm": "layer", "residual": True},
        releases(),
    ),
    "tall": ({"rows": 32768, "columns": 768}, releases(last="2.9")),
}


@pytest.mark.parametrize("scheduler", ["stock", "fixed"])
@pytest.mark.parametrize("shape", SHAPES)
def test_both_reductions_share_a_kernel(fusion, shape, scheduler):
    params, failing = SHAPES[shape]
    plan = fusion.run(norm_backward, params=params, scheduler=scheduler)
    with fusion.known_defect(
        "two kernels read the inputs", releases=failing, when=scheduler == "stock"
    ):
        plan.assert_kernel_count(1, kind="mix_order", phase="backward")
    fusion.assert_golden(plan)


def test_one_compilation_serves_every_row_count(run_checked):
    plan = run_checked(norm_backward, rows=(301, 2, 77), columns=24, norm="layer", residual=True)
    assert [graph.phase for graph in plan.graphs] == ["forward", "backward"]
    plan.assert_kernel_count(1, kind="mix_order")


def test_a_dynamic_row_count_may_cross_stocks_thresholds(fusion):
    params = {"rows": (2048, 5000, 33), "columns": 2048}
    plan = fusion.run(norm_backward, params=params, scheduler="fixed")
    assert [graph.phase for graph in plan.graphs] == ["forward", "backward"]
    plan.assert_kernel_count(1, kind="mix_order")


@pytest.mark.parametrize("form", ["exp", "interleaved", "reordered", "scaled"])
def test_column_sums_reach_their_place(run_checked, form):
    plan = run_checked(both_sums, form=form, rows=1001, dim=12)
    plan.assert_kernel_count(1, kind="mix_order")
    plan.assert_code("CHECK: 'fusecheck_kind': 'mix_order'")


def test_gradients_into_one_table(run_checked):
    run_checked(modulation_table, rows=8001, dim=12).assert_code(
        "CHECK: 'fusecheck_kind': 'mix_order'"
    )


def test_the_widest_row_does_not_spill(fusion):
    params = {"rows": 1024, "columns": 16384}
    plan = fusion.run(rms_norm, params=params, scheduler="fixed", compile_kernels=True)
    assert [kernel.spills for kernel in plan.kernels if kernel.kind == "mix_order"] == [0]


@pytest.mark.parametrize(
    ("params", "config"),
    [
        ({"rows": 16, "columns": 8192}, {}),
        ({"rows": 1024, "columns": 32768}, {}),
        ({"rows": 2048, "columns": 8192}, {"triton.mix_order_reduction": False}),
    ],
    ids=["few_rows", "too_wide", "turned_off"],
)
def test_where_it_stays_off(fusion, params, config):
    if config and fusion.release in releases(last="2.9"):
        pytest.skip("the option is from 2.10")
    plan = fusion.run(rms_norm, params=params, config=config, scheduler="fixed")
    plan.assert_kernel_count(0, kind="mix_order")


@pytest.mark.parametrize("vocabulary", [8192, 32000])
def test_the_backward_of_an_aligned_loss_stays_stocks(fusion, vocabulary):
    """Its sum shares no loop with its result. As one block, Triton takes minutes to compile it."""
    params = {"form": "loss", "rows": 512, "columns": vocabulary, "grad": True}
    plan = fusion.run(everyday, params=params, scheduler="fixed")
    assert "fusecheck_kind" not in plan.graphs[-1].code
