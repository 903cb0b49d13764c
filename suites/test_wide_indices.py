"""No index is computed in fewer bits than it needs, in stock's kernels or in ours."""

import pytest

from fixtures.defects import wide_indices
from scripts.differential import has_block_kernel
from suites.releases import releases
from suites.repairs import check_results

pytestmark = pytest.mark.usefixtures("needs_triton")
both_schedulers = pytest.mark.parametrize("scheduler", ["stock", "fixed"])


@pytest.mark.parametrize(
    ("params", "failing"),
    [
        ({"form": "product"}, releases()),
        ({"form": "square"}, releases()),
        ({"form": "chosen"}, releases(last="2.11")),
        ({"form": "wraps"}, releases()),
        ({"form": "grows", "counts": (8, 64)}, releases()),
    ],
    ids=["product", "square", "chosen", "int16", "at a later size"],
)
@both_schedulers
def test_arithmetic_on_positions(fusion, params, failing, scheduler):
    defect = "arithmetic on positions is done in the kernel's index width"
    check_results(fusion, wide_indices.hashed_positions, params, scheduler, defect, failing)


@both_schedulers
def test_int32_rows_of_a_huge_buffer(fusion, scheduler):
    if scheduler == "stock" and fusion.target == "cuda":
        pytest.skip("would store out of bounds")
    defect, failing = "a row's offset is computed in int32", releases(last="2.11")
    options = {"raises": "writes outside its buffers"}
    check_results(fusion, wide_indices.unpermute_rows, {}, scheduler, defect, failing, **options)


def test_a_block_kernel_widens_a_loaded_int8_offset(fusion, run_checked):
    plan = run_checked(wide_indices.bias_behind_max_pool)
    if fusion.release in releases(last="2.11"):  # Later ones do not offer us that kernel.
        assert any("_blk_" in x.name and "'*i8'" in x.code for x in plan.graphs[-1].kernels)


def test_a_block_kernel_widens_a_loaded_row_number(fusion):
    plan = fusion.run(wide_indices.softmax_of_window, scheduler="fixed")
    assert has_block_kernel(plan)
    plan.assert_code("CHECK: tl.load(\nCHECK: .to(tl.int64)\nCHECK: tl.where(\nCHECK: 4096*tmp")


@pytest.mark.parametrize(("copies", "width"), [(576, "int64"), (16, "int32")])
def test_a_block_kernel_is_as_wide_as_its_positions(fusion, copies, width):
    plan = fusion.run(
        wide_indices.weighted_by_position, params={"copies": copies}, scheduler="fixed"
    )
    plan.assert_code(f"CHECK: program = tl.program_id(0).to(tl.{width})")
