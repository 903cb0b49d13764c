"""Each whole workload, at a small size on real ranks, gives eager's results.

Where a workload can, it compares with the unsharded model. On a target that runs nothing, the ranks
are gloo's, and as few as will do, since each compiles the whole graph.
"""

import pytest

from fixtures.models import training
from fixtures.models.expert_parallel import expert_block
from fixtures.models.llama import decoder_stack
from suites.extended import every_fourth
from suites.targets import is_described

pytestmark = pytest.mark.starts_ranks
SMALL = {"layers": 1, "hidden": 512}


@pytest.fixture
def check(fusion, cpu):
    def check(workload, world_size, scheduler, slow=False, **params):
        if slow and is_described(fusion):
            pytest.skip("takes a minute on gloo: ask for it with --fusion-target=cpu")
        runner, world_size = (cpu, 2) if is_described(fusion) else (fusion, world_size)
        plan = runner.run(workload, params=params, world_size=world_size, scheduler=scheduler)
        assert plan.matches_eager
        assert len(plan.ranks) == world_size

    return check


@pytest.mark.parametrize(
    ("form", "dtype", "step", "partition", "world_size", "scheduler"),
    every_fourth(
        [
            ("sequence", "fp8", "decode", True, 4, "fixed"),
            ("plain", "bf16", "decode", False, 4, "stock"),
            ("async", "bf16", "prefill", True, 8, "fixed"),
            ("rewritten", "fp8", "prefill", False, 4, "fixed"),
        ]
    ),
)
def test_llama(check, form, dtype, step, partition, world_size, scheduler):
    options = {"form": form, "dtype": dtype, "step": step, "partition": partition}
    check(decoder_stack, world_size, scheduler, **options, **SMALL, unsharded=True)


def test_training(fusion, check):
    with fusion.known_defect(
        "an all-gather refuses the strided result of an async-TP op",
        releases=["2.8"],
        raises="is_contiguous",
    ):
        check(training.tensor_parallel_step, 4, "fixed", **SMALL, tokens=32)


def test_training_on_two_dimensions(check):
    check(training.two_dimensional_step, 4, "fixed", slow=True, **SMALL, tokens=32)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.extended
def test_hugging_face(check, family):
    pytest.importorskip("transformers", minversion="5.27")
    from fixtures.models.transformers_models import tensor_parallel

    check(tensor_parallel, 4, "fixed", slow=family == "qwen3", family=family, **SMALL, tokens=32)


def test_experts(check):
    check(expert_block, 8, "fixed", hidden=256, tokens=64, unsharded=True)
