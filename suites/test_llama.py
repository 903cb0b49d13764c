"""A Llama 70B stack keeps its seams fused in every parallel form, hand-written or from a pass."""

from itertools import combinations
from typing import NamedTuple

import pytest

from fixtures.llama import decoder_stack

LAYERS = 2


class Options(NamedTuple):
    form: str
    dtype: str
    step: str
    partition: bool
    world_size: int
    scheduler: str

    def __str__(self):
        cut = "partitioned" if self.partition else "whole"
        return f"{self.form}-{self.dtype}-{self.step}-{cut}-{self.world_size}-{self.scheduler}"


CASES = [
    # Plain is what the others are compared with, so it has each dtype under each scheduler.
    Options("plain", "fp8", "prefill", True, 8, "stock"),
    Options("plain", "fp8", "prefill", True, 8, "fixed"),
    Options("plain", "bf16", "decode", False, 4, "stock"),
    Options("plain", "bf16", "decode", False, 4, "fixed"),
    Options("async", "fp8", "prefill", True, 8, "stock"),
    Options("async", "fp8", "prefill", True, 8, "fixed"),
    Options("async", "bf16", "decode", False, 4, "fixed"),
    Options("sequence", "fp8", "decode", True, 4, "fixed"),
    Options("sequence", "bf16", "prefill", False, 8, "stock"),
    Options("rewritten", "fp8", "prefill", False, 4, "stock"),
    Options("rewritten", "bf16", "decode", True, 8, "fixed"),
]
_plans = {}


@pytest.fixture
def run(fusion, sizes):
    """Compiles each case once, however many tests ask about it."""

    def run(case):
        if case not in _plans:
            params = {**case._asdict(), "layers": LAYERS, **sizes}
            world_size, scheduler = params.pop("world_size"), params.pop("scheduler")
            _plans[case] = fusion.run(
                decoder_stack, params=params, world_size=world_size, scheduler=scheduler
            )
        return _plans[case]

    return run


def split_seam(fusion, case, plan):
    return fusion.known_defect(
        "the seam splits over `tokens // world_size` rows",
        releases=["2.8", "2.9", "2.10"],
        when=case.form != "plain" and plan.scheduler == "stock" and plan.device != "cpu",
    )


def test_the_cases_cover_every_pair_of_options():
    for one, other in combinations(zip(*CASES, strict=True), 2):
        assert len(set(zip(one, other, strict=True))) == len(set(one)) * len(set(other))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_stack(fusion, run, on_gpu, case):
    plan = run(case)
    seam = ["all_reduce"] if case.form == "plain" else ["reduce_scatter", "all_gather"]
    plan.assert_collectives(*seam * (2 * LAYERS + 1))
    if case.form == "async":
        plan.assert_collectives_overlapped()
    last = "clamp" if case.dtype == "fp8" else "mul"
    plan.assert_fused("silu", last)
    with split_seam(fusion, case, plan):
        plan.assert_fused("mean", last)
    if on_gpu:
        # Cut at each layer's attention.
        assert plan.code.count("def partition_") == case.partition * (LAYERS + 1)
        fusion.assert_golden(plan)


@pytest.mark.parametrize("case", [case for case in CASES if case.form != "plain"], ids=str)
def test_no_form_has_more_kernels_than_plain(fusion, run, case):
    alike = "plain", case.dtype, case.scheduler
    plain = next(x for x in CASES if (x.form, x.dtype, x.scheduler) == alike)
    plan = run(case)
    with split_seam(fusion, case, plan):
        plan.assert_no_more_kernels_per_layer(run(plain))


@pytest.mark.parametrize("case", [case for case in CASES if case.form == "sequence"], ids=str)
def test_sequence_parallelism_alone_overlaps_nothing(run, case):
    with pytest.raises(AssertionError, match=f"{4 * LAYERS} collectives next to a matmul, not"):
        run(case).assert_collectives_overlapped()
