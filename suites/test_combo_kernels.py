"""Independent ops and foreach ops compile, and share a kernel where the backend has combos."""

import pytest

from fixtures.defects.combos import bounded_reductions, foreach_step, independent_ops, two_dropouts
from suites.releases import releases
from suites.targets import is_described

COMBO = {"combo_kernels": True}

pytestmark = pytest.mark.parametrize("scheduler", ["stock", "fixed"])


@pytest.fixture(autouse=True)
def needs_triton(on_gpu):
    if not on_gpu:
        pytest.skip("combo kernels are Triton's")


@pytest.mark.parametrize(
    ("places", "combos", "failing"),
    [
        ("dddd", 1, []),
        ("cccc", 0, ["2.8", "2.9"]),
        ("dcdc", 1, ["2.8", "2.9"]),
        ("dc" * 6, 1, ["2.8", "2.9"]),
    ],
    ids=["gpu", "cpu", "mixed", "many_mixed"],
)
def test_ops_are_grouped_by_device(fusion, places, combos, failing, scheduler):
    with fusion.known_defect(
        "ops on the CPU are put into a combo kernel",
        releases=failing,
        when=scheduler == "stock",
        raises="type.self.=|'Tuple' object",
    ):
        params = {"places": places}
        plan = fusion.run(independent_ops, params=params, config=COMBO, scheduler=scheduler)
        plan.assert_kernel_count(combos, kind="combo")
        plan.assert_kernel_count(int("c" in places), kind="cpp")


def test_an_argument_of_one_is_a_constant(fusion, scheduler):
    with fusion.known_defect(
        "Triton rejects a constexpr that has no value",
        releases=["2.8", "2.9"],
        when=scheduler == "stock",
        raises="NameError|NoneType|load_seed_offset",
    ):
        plan = fusion.run(two_dropouts, config=COMBO, scheduler=scheduler, compile_kernels=True)
        plan.assert_code("CHECK: 'constants': {'load_seed_offset")


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"rows": (4, 6), "dtype": "bfloat16", "bound": 50, "widths": (33, 50)},
        {"dynamic_rows": True},
    ],
    ids=["matrix", "bf16_3d", "dynamic_rows"],
)
def test_reductions_of_bounded_width_share_a_kernel(fusion, params, scheduler):
    with fusion.known_defect(
        "a combo kernel cannot size the block of a dynamic reduction",
        releases=releases(last="2.13"),
        when=scheduler == "stock",
        raises="Dynamic shape on reduction dimension",
    ):
        checks = {"interpret": is_described(fusion), "compile_kernels": True}
        plan = fusion.run(
            bounded_reductions, params=params, config=COMBO, scheduler=scheduler, **checks
        )
        assert [kernel.kind for kernel in plan.kernels] == ["combo"]
        assert plan.matches_eager


@pytest.mark.parametrize(
    "params",
    [{}, {"shapes": ((8, 64, 256), (256,), (256, 1024)), "dtype": "bfloat16"}],
    ids=["matrices", "bf16_3d"],
)
def test_a_foreach_step_with_norms_compiles(fusion, params, scheduler):
    with fusion.known_defect(
        "loop reordering asserts on a foreach node with fused members",
        releases=["2.8", "2.9", "2.10", "2.11"],
        when=scheduler == "stock",
        raises="reorder_loops_by_dep_pair",
    ):
        config = {"loop_ordering_after_fusion": True}  # The default from 2.10.
        plan = fusion.run(foreach_step, params=params, config=config, scheduler=scheduler)
        assert sum(kernel.name.startswith("triton_for") for kernel in plan.kernels) == 2
