"""Writing into an input changes nothing else, and copies no more than it must."""

import pytest

from fixtures.defects.overwrites import (
    chunks_into_buffer,
    result_from_state,
    scatter_then_update,
    two_writes,
)
from suites.releases import releases
from suites.repairs import check_results

both_schedulers = pytest.mark.parametrize("scheduler", ["stock", "fixed"])
pytestmark = pytest.mark.usefixtures("needs_triton")


@pytest.mark.parametrize("read", ["mirror", "roll", "first row", "gather"])
@both_schedulers
def test_a_kernel_does_not_overwrite_what_it_still_reads(fusion, read, scheduler):
    if scheduler == "stock" and fusion.target == "cuda":
        pytest.skip("a GPU may win the race")
    defect = "a kernel reads other elements of what it overwrites"
    check_results(
        fusion, scatter_then_update, {"read": read}, scheduler, defect, releases(last="2.14")
    )


def test_an_update_of_the_same_elements_stays_fused(run_checked):
    run_checked(scatter_then_update, read="same").assert_kernel_count(2)


@pytest.mark.parametrize(
    ("form", "failing"),
    [
        ("snapshot", releases(last="2.14")),
        ("indexed_view", releases(last="2.14")),
        ("stored", releases()),
        ("cloned", releases()),
        ("handed_on", []),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@both_schedulers
def test_a_result_has_memory_of_its_own(fusion, form, failing, scheduler):
    defect = "a result is built in an input's memory"
    options = {"raises": "shares memory with"}
    check_results(fusion, result_from_state, {"form": form}, scheduler, defect, failing, **options)


def test_a_view_of_an_input_is_not_copied(run_checked):
    run_checked(result_from_state, form="own_view").assert_allocations(0)


@pytest.mark.parametrize("form", ["rows", "added", "selected"])
@both_schedulers
def test_each_chunk_dies_at_its_write(fusion, form, scheduler):
    plan = fusion.run(chunks_into_buffer, params={"form": form}, scheduler=scheduler)
    result = 4096 * 1024 * 4
    with fusion.known_defect(
        "all chunks live until one last kernel", releases=releases(), when=scheduler == "stock"
    ):
        assert plan.graphs[0].peak_bytes <= result + 2 * result // 8
    if form == "rows":
        fusion.assert_golden(plan)


@pytest.mark.parametrize("form", ["rows", "added", "selected"])
def test_chunks_give_eagers_results(run_checked, form):
    assert run_checked(chunks_into_buffer, form=form, tokens=512, chunks=4).kernel_count >= 4


@both_schedulers
def test_a_slice_and_then_rows_are_written_in_place(fusion, scheduler):
    plan = fusion.run(two_writes, scheduler=scheduler)
    with fusion.known_defect(
        "two writes copy the whole cache", releases=releases(), when=scheduler == "stock"
    ):
        plan.assert_allocations(0)
    fusion.assert_golden(plan)


@pytest.mark.parametrize(
    "form", ["slice, index", "index, slice", "slice, slice", "slice, index, slice"]
)
def test_no_kernel_goes_through_the_whole_cache(run_checked, form):
    plan = run_checked(two_writes, form=form, slots=512)
    assert all(int(kernel.size) <= 8 * 64 for kernel in plan.kernels)
