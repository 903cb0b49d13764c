"""A value keeps what it held when it was made, whatever is written later."""

import pytest

from fixtures.defects.stale_reads import (
    assembled_argument,
    copied_slice,
    copy_of_updated_input,
    permuted_in_place,
    read_before_foreach,
)
from suites.releases import releases
from suites.repairs import check_results
from suites.targets import is_described

pytestmark = pytest.mark.parametrize("scheduler", ["stock", "fixed"])


def check(fusion, workload, form, scheduler, defect, failing=None):
    check_results(fusion, workload, {"form": form}, scheduler, defect, failing or releases())


@pytest.mark.parametrize("form", ["rows", "twice", "select", "dynamic"])
def test_a_mutating_op_gets_the_slice_that_was_copied(fusion, form, scheduler):
    check(fusion, copied_slice, form, scheduler, "a copied slice is read from its tensor's start")


@pytest.mark.parametrize("form", ["cat", "slice_scatter"])
def test_a_mutating_op_may_get_what_was_put_together(fusion, form, scheduler):
    options = {"scheduler": scheduler, "interpret": is_described(fusion)}
    assert fusion.run(assembled_argument, params={"form": form}, **options).matches_eager


@pytest.mark.parametrize("form", ["op", "indexed"])
def test_a_write_to_a_copy_leaves_the_input_alone(fusion, form, scheduler):
    defect = "a write to a copy lands in the input"
    check(fusion, copy_of_updated_input, form, scheduler, defect, releases("2.16"))


@pytest.mark.parametrize("form", ["patched", "scaled"])
def test_a_foreach_op_does_not_overtake_a_read(fusion, on_gpu, form, scheduler):
    if scheduler == "stock" and not on_gpu:
        pytest.skip("the defect is recorded for GPU code")
    check(fusion, read_before_foreach, form, scheduler, "a read sees a later foreach op's write")


@pytest.mark.parametrize("form", ["transposed", "rotated"])
def test_a_permuted_copy_is_made_before_it_is_written_back(fusion, form, scheduler):
    if scheduler == "stock" and not is_described(fusion):
        pytest.skip("the outcome of stock's race is not certain")
    defect = "one kernel reads a tensor in one order and writes it in another"
    check(fusion, permuted_in_place, form, scheduler, defect, releases("2.10"))
