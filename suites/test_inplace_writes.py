"""A write in place keeps the copies that it needs, and makes none that it does not."""

import pytest

from fixtures.defects.inplace import copy_then_overwrite, kv_pool_write, swap_inputs
from suites.releases import releases
from suites.repairs import check_results
from suites.targets import is_described

pytestmark = pytest.mark.parametrize("scheduler", ["stock", "fixed"])


def name(value):
    return "-".join(map(str, value.values())) if isinstance(value, dict) else "write"


@pytest.mark.parametrize(
    ("params", "failing"),
    [
        ({"form": "send"}, releases(last="2.14")),
        ({"form": "send", "shape": (6, 4, 16), "dtype": "bfloat16"}, releases(last="2.14")),
        ({"form": "send", "dynamic_rows": True}, releases(last="2.14")),
        ({"form": "strided"}, releases(last="2.14")),
        ({"form": "listed"}, releases(last="2.14")),
        ({"form": "recv"}, []),
    ],
    ids=name,
)
def test_an_op_reads_the_copy_that_it_was_given(fusion, params, failing, scheduler):
    with fusion.known_defect(
        "the copy is dropped",
        releases=failing,
        when=scheduler == "stock",
        raises="differ from eager",
    ):
        plan = fusion.run(
            copy_then_overwrite,
            params=params,
            scheduler=scheduler,
            interpret=is_described(fusion),
        )
        assert plan.matches_eager


def test_two_inputs_can_trade_places(fusion, scheduler):
    with fusion.known_defect(
        "the second input gets the first one's new value",
        releases=releases(last="2.14"),
        when=scheduler == "stock",
        raises="differ from eager",
    ):
        plan = fusion.run(swap_inputs, scheduler=scheduler, interpret=is_described(fusion))
        assert plan.matches_eager


@pytest.mark.parametrize("form", ["shift", "permute"])
def test_a_scatter_does_not_race_with_itself(fusion, form, scheduler):
    if scheduler == "stock" and not is_described(fusion):
        pytest.skip("the outcome of stock's race is not certain")
    defect, failing = (
        "one kernel reads and writes different elements of one buffer",
        releases(last="2.14"),
    )
    check_results(
        fusion, copy_then_overwrite, {"form": form}, scheduler, defect, failing, "has a race"
    )


@pytest.mark.parametrize(
    ("params", "failing"),
    [
        ({"form": "indexed"}, releases(last="2.12")),
        ({"form": "indexed", "dynamic_sizes": True}, releases(last="2.12")),
        ({"form": "indexed", "dtype": "bfloat16"}, releases(last="2.12")),
        ({"form": "indexed", "dtype": "float16", "seen_as": "int32"}, releases(last="2.12")),
        ({"form": "paged"}, releases(last="2.12")),
        ({"form": "paged", "dtype": "bfloat16", "seen_as": "bfloat16"}, releases(last="2.12")),
        ({"form": "layer"}, releases(last="2.16")),
        ({"form": "layer", "dtype": "bfloat16", "dynamic_sizes": True}, releases(last="2.16")),
        ({"form": "twice", "dtype": "bfloat16", "seen_as": "int16"}, releases(last="2.16")),
        ({"form": "stale", "dtype": "float16", "seen_as": "int16"}, releases(last="2.12")),
        ({"form": "sliced"}, []),
    ],
    ids=name,
)
def test_a_write_through_a_view_does_not_copy_the_pool(fusion, params, failing, scheduler):
    # Where stock makes no copy its store may be wrong, which is the next test's claim.
    if scheduler == "stock" and not is_described(fusion) and fusion.release not in failing:
        pytest.skip("stock makes no copy")
    interpret = is_described(fusion) and scheduler == "fixed"
    plan = fusion.run(kv_pool_write, params=params, scheduler=scheduler, interpret=interpret)
    assert plan.matches_eager or scheduler == "stock"
    with fusion.known_defect(
        "the pool is copied out and back", releases=failing, when=scheduler == "stock"
    ):
        assert plan.graphs[0].peak_bytes <= 8 * 64 * 4  # The tokens' own size, in float32.


def test_a_write_through_another_dtype_stores_the_bits(fusion, scheduler):
    with fusion.known_defect(
        "the integers are converted to the pool's dtype",
        releases=["2.13", "2.14", "2.15", "2.16"],
        when=scheduler == "stock",
        raises="differ from eager",
    ):
        params, interpret = {"dtype": "float16", "seen_as": "int16"}, is_described(fusion)
        plan = fusion.run(kv_pool_write, params=params, scheduler=scheduler, interpret=interpret)
        assert plan.matches_eager


def test_a_large_pool_takes_one_scatter(fusion, scheduler):
    if (
        scheduler == "stock"
        and not is_described(fusion)
        and fusion.release not in releases(last="2.12")
    ):
        pytest.skip("stock's store is wrong")
    params = {"slots": 65536, "dim": 1024, "tokens": 512}
    plan = fusion.run(kv_pool_write, params=params, scheduler=scheduler)
    with fusion.known_defect(
        "the pool is copied out and back", releases=releases(last="2.12"), when=scheduler == "stock"
    ):
        plan.assert_allocations(0)
        plan.assert_kernel_count(1)
    fusion.assert_golden(plan)
