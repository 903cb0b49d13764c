"""A write in place keeps the copies that it needs, and makes none that it does not."""

import re

import pytest

from fixtures.inplace import copy_then_overwrite, kv_pool_write, swap_inputs

pytestmark = pytest.mark.parametrize("scheduler", ["stock", "fixed"])


def up_to(last):
    return [f"2.{minor}" for minor in range(8, last + 1)]


def name(value):
    return "-".join(map(str, value.values())) if isinstance(value, dict) else "write"


@pytest.mark.parametrize(
    ("params", "failing"),
    [
        ({"form": "send"}, up_to(14)),
        ({"form": "send", "shape": (6, 4, 16), "dtype": "bfloat16"}, up_to(14)),
        ({"form": "send", "dynamic_rows": True}, up_to(14)),
        ({"form": "strided"}, up_to(14)),
        ({"form": "listed"}, up_to(14)),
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
            interpret=fusion.target == "h100",
        )
        assert plan.matches_eager


def test_two_inputs_can_trade_places(fusion, scheduler):
    with fusion.known_defect(
        "the second input gets the first one's new value",
        releases=up_to(14),
        when=scheduler == "stock",
        raises="differ from eager",
    ):
        plan = fusion.run(swap_inputs, scheduler=scheduler, interpret=fusion.target == "h100")
        assert plan.matches_eager


@pytest.mark.parametrize("form", ["shift", "permute"])
def test_a_scatter_does_not_race_with_itself(fusion, form, scheduler):
    if scheduler == "stock" and fusion.target != "h100":
        pytest.skip("the outcome of stock's race is not certain")
    params = {"form": form}
    plan = fusion.run(
        copy_then_overwrite, params=params, scheduler=scheduler, interpret=fusion.target == "h100"
    )
    with fusion.known_defect(
        "one kernel reads and writes different elements of one buffer",
        releases=up_to(14),
        when=scheduler == "stock",
    ):
        assert not re.search(r"\((\w+), \1\b", plan.graphs[0].code.partition("def call(")[2])


@pytest.mark.parametrize(
    ("params", "failing"),
    [
        ({"form": "indexed"}, up_to(12)),
        ({"form": "indexed", "dynamic_sizes": True}, up_to(12)),
        ({"form": "indexed", "dtype": "bfloat16"}, up_to(12)),
        ({"form": "indexed", "dtype": "float16", "seen_as": "int32"}, up_to(12)),
        ({"form": "paged"}, up_to(12)),
        ({"form": "paged", "dtype": "bfloat16", "seen_as": "bfloat16"}, up_to(12)),
        ({"form": "layer"}, up_to(16)),
        ({"form": "layer", "dtype": "bfloat16", "dynamic_sizes": True}, up_to(16)),
        ({"form": "twice", "dtype": "bfloat16", "seen_as": "int16"}, up_to(16)),
        ({"form": "stale", "dtype": "float16", "seen_as": "int16"}, up_to(12)),
        ({"form": "sliced"}, []),
    ],
    ids=name,
)
def test_a_write_through_a_view_does_not_copy_the_pool(fusion, params, failing, scheduler):
    # Where stock makes no copy its store may be wrong, which is the next test's claim.
    if scheduler == "stock" and fusion.target != "h100" and fusion.release not in failing:
        pytest.skip("stock makes no copy")
    interpret = fusion.target == "h100" and scheduler == "fixed"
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
        params, interpret = {"dtype": "float16", "seen_as": "int16"}, fusion.target == "h100"
        plan = fusion.run(kv_pool_write, params=params, scheduler=scheduler, interpret=interpret)
        assert plan.matches_eager


def test_a_large_pool_takes_one_scatter(fusion, scheduler):
    if scheduler == "stock" and fusion.target != "h100" and fusion.release not in up_to(12):
        pytest.skip("stock's store is wrong")
    params = {"slots": 65536, "dim": 1024, "tokens": 512}
    plan = fusion.run(kv_pool_write, params=params, scheduler=scheduler)
    with fusion.known_defect(
        "the pool is copied out and back", releases=up_to(12), when=scheduler == "stock"
    ):
        plan.assert_allocations(0)
        plan.assert_kernel_count(1)
    fusion.assert_golden(plan)
