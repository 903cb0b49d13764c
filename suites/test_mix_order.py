"""A row reduction and a column reduction of one tensor share a kernel, and give eager's results."""

import ast
import re
from importlib import metadata
from unittest import mock

import pytest

from fixtures.defects.norm_backwards import (
    both_sums,
    keepdim_gain,
    modulation_table,
    rms_norm,
    shifted_sequence,
    sums_beside_a_counter,
)
from fusecheck.common.releases import release_of
from scripts.firing import without_speed_fixes
from suites.releases import releases
from suites.repairs import under
from suites.targets import is_described

RELEASE = release_of(metadata.version("torch"))
ANY_SIZE = {"triton.mix_order_reduction_non_strict_mode": True}
UP_TO_2_12 = releases("2.10", "2.12")
UP_TO_2_14 = releases("2.10", "2.14")

pytestmark = [
    pytest.mark.skipif(RELEASE < (2, 10), reason="no mix-order reduction before 2.10"),
    pytest.mark.usefixtures("needs_triton"),
]
both_schedulers = pytest.mark.parametrize("scheduler", ["stock", "fixed"])


@pytest.fixture
def run_small(fusion):
    """Runs a workload at a size that the interpreter gets through, where stock would not fuse."""
    if RELEASE < (2, 11):
        pytest.skip("2.10 fuses only sizes that are too large to interpret")

    def run(workload, params, scheduler, kernels=1):
        plan = fusion.run(
            under(scheduler, workload),
            params=params,
            config=ANY_SIZE,
            scheduler=scheduler,
            interpret=is_described(fusion),
        )
        plan.assert_kernel_count(kernels, kind="mix_order")
        assert plan.matches_eager

    return run


def split_size(plan):
    return int(re.search(r"'RSPLIT_SIZE': (\d+)", plan.graphs[-1].code)[1])


def test_the_backward_of_a_tall_norm_is_fused(fusion):
    plan = fusion.run(rms_norm)
    plan.assert_kernel_count(1, kind="mix_order", phase="backward")
    fusion.assert_golden(plan)


def test_without_the_option_the_inputs_are_read_twice(fusion):
    on, off = (
        fusion.run(rms_norm, config={"triton.mix_order_reduction": x}) for x in (True, False)
    )
    off.assert_kernel_count(0, kind="mix_order")
    moved_on, moved_off = (sum(x.bytes for x in plan.graphs[-1].launches) for plan in (on, off))
    assert moved_off - moved_on > 32768 * 768 * 2


@pytest.mark.parametrize(("columns", "fused"), [(4096, 1), (16384 + 256, 0)])
def test_wide_rows_are_fused_while_one_fits_a_block(fusion, columns, fused):
    if fusion.target == "cuda" and columns > 4096:
        pytest.skip("takes tens of gigabytes to compare with eager")
    plan = fusion.run(rms_norm, params={"rows": 2 * columns, "columns": columns})
    plan.assert_kernel_count(fused, kind="mix_order")


@pytest.mark.parametrize(("rows", "expected"), [(8192, 16), (65536, 32), (147456, 128)])
def test_the_split_size_grows_with_the_rows(fusion, rows, expected):
    plan = fusion.run(both_sums, params={"rows": rows})
    assert split_size(plan) == expected


def test_the_split_size_can_be_set(fusion):
    config = {"triton.mix_order_reduction_split_size": 64}
    plan = fusion.run(both_sums, params={"rows": 8192}, config=config)
    assert split_size(plan) == 64
    plan.assert_code("CHECK: .view(128, 768)")


def warps(plan):
    """The numbers of warps that Inductor would launch the kernel with."""
    from torch._inductor.runtime import hints, triton_heuristics

    code = plan.graphs[-1].code
    sizes = ast.literal_eval(re.search(r"size_hints=(\{.*?\})", code)[1])
    device = hints.DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, warp_size=32)
    with mock.patch.object(triton_heuristics, "cached_autotune") as tune:
        triton_heuristics.persistent_reduction(
            sizes,
            hints.ReductionHint[re.search(r"ReductionHint\.(\w+)", code)[1]],
            triton_meta={"device": device, "signature": {}},
            inductor_meta={"RSPLIT_SIZE": split_size(plan)},
        )
    return {config.num_warps for config in tune.call_args.args[1]}


def test_wider_rows_get_more_warps(fusion):
    narrow, wide = (fusion.run(both_sums, params={"dim": dim}) for dim in (768, 4096))
    assert max(warps(narrow)) < min(warps(wide))


@both_schedulers
@pytest.mark.parametrize(
    ("workload", "params", "kernels", "failing", "error"),
    [
        (shifted_sequence, {"batch": 32, "seq": 5}, 1, ["2.11"], "is invalid for input of size"),
        (keepdim_gain, {"rows": (2, 48)}, 1, UP_TO_2_12, "invalid gradient"),
        (modulation_table, {"rows": 96}, 2, UP_TO_2_14, "differ from eager"),
    ],
    ids=["shifted_sequence", "keepdim_gain", "modulation_table"],
)
def test_gradients(fusion, run_small, workload, params, kernels, failing, error, scheduler):
    with fusion.known_defect(
        "the column sums are finished wrongly",
        releases=failing,
        when=scheduler == "stock",
        raises=error,
    ):
        run_small(workload, {**params, "dim": 64}, scheduler, kernels)


@pytest.mark.parametrize(
    ("workload", "kernels"), [(shifted_sequence, 1), (keepdim_gain, 1), (modulation_table, 2)]
)
def test_gradients_stay_fused_at_full_size(fusion, workload, kernels):
    plan = fusion.run(under("fixed", workload), scheduler="fixed")
    plan.assert_kernel_count(kernels, kind="mix_order", phase="backward")


@both_schedulers
@pytest.mark.parametrize(
    ("params", "failing"),
    [
        ({"form": "heads"}, UP_TO_2_12),
        ({"form": "transposed", "dtype": "bfloat16"}, UP_TO_2_12),
        ({"form": "scaled"}, UP_TO_2_12),
        ({"form": "cat", "dynamic_rows": True}, UP_TO_2_14),
        ({"form": "exp"}, UP_TO_2_14),
        ({"form": "exp", "dynamic_rows": True}, UP_TO_2_14),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else "sums",
)
def test_column_sums(fusion, run_small, params, failing, scheduler):
    with fusion.known_defect(
        "the column sums are misshapen, lost, or take in rows beyond the last",
        releases=failing,
        when=scheduler == "stock",
        raises="differ from eager",
    ):
        run_small(both_sums, {**params, "rows": 101, "dim": 64}, scheduler)


@both_schedulers
@pytest.mark.parametrize(
    ("workload", "params", "failing", "check"),
    [
        (both_sums, {"dtype": "bfloat16"}, ["2.10"], r"\(dim=0.*\.to\(torch\.bfloat16\)"),
        (shifted_sequence, {}, ["2.10", "2.11"], r"\[1 \* \(\(-2\) \+ 2\*s\d+\) \*"),
        (keepdim_gain, {}, UP_TO_2_12, r"\(dim=0\)\.view\(\[1, 1, 768\]\)"),
        (modulation_table, {}, UP_TO_2_14, r"\.copy_\(workspace"),
        (both_sums, {"form": "exp", "rows": 20001, "dim": 320}, UP_TO_2_14, r"tl\.where\(xmask"),
    ],
    ids=["dtype", "slice", "shape", "place", "tail_rows"],
)
def test_the_code_at_full_size(fusion, workload, params, failing, check, scheduler):
    """Covers 2.10, whose fused sizes are too large to interpret."""
    if fusion.target == "cuda" and scheduler == "stock" and fusion.release in failing:
        pytest.skip("the wrong code would run")
    plan = fusion.run(under(scheduler, workload), params=params, scheduler=scheduler)
    with fusion.known_defect(
        "the column sums are finished wrongly", releases=failing, when=scheduler == "stock"
    ):
        assert re.search(check, plan.graphs[-1].code)


def test_a_launch_is_not_shared_with_the_level_that_stocks_kernel_drops(fusion):
    """Stock's kernel takes over a split sum's second level, whose input then never exists."""
    if RELEASE < (2, 11):
        pytest.skip("2.10 fuses only sizes that are too large to interpret")
    workload = without_speed_fixes(sums_beside_a_counter, "shared_launches")
    plan = fusion.run(workload, config=ANY_SIZE, scheduler="fixed", interpret=is_described(fusion))
    plan.assert_kernel_count(1, kind="mix_order")
    assert plan.matches_eager
