"""Programs that nobody wrote for a fix give eager's results under the fixed scheduler.

These are a few seeds of each family of `scripts/fuzz.py`.
"""

import pytest

from scripts.differential import FAILED, FAMILIES, OK, check, has_block_kernel
from suites.targets import is_described


def run(fusion, family, **params):
    workload = "fixtures.generators.{}:{}".format(*FAMILIES[family])
    plan = fusion.run(workload, params=params, scheduler="fixed", interpret=is_described(fusion))
    assert plan.matches_eager, plan.notes
    return plan


@pytest.mark.parametrize("seed", range(10))
def test_random_program(fusion, seed):
    run(fusion, "programs", seed=seed)


def test_random_blocks(fusion, needs_triton):
    plans = [run(fusion, "blocks", seed=seed) for seed in range(10)]
    assert sum(map(has_block_kernel, plans)) >= 5


def test_random_attention(fusion, needs_triton):
    plans = [run(fusion, "attention", seed=seed) for seed in range(5)]
    assert any("repeated_heads" in plan.ranks[0].settings.fixes_that_acted for plan in plans)


@pytest.mark.extended
def test_drawn_programs(fusion, needs_triton):
    hypothesis = pytest.importorskip("hypothesis")
    from fixtures.generators.indexing_programs import programs

    plans = []

    @hypothesis.settings(max_examples=12, derandomize=True, deadline=None, database=None)
    @hypothesis.given(programs())
    def matches_eager(text):
        plans.append(run(fusion, "drawn", text=text))

    matches_eager()
    assert sum(map(has_block_kernel, plans)) >= 4


@pytest.mark.parametrize("placement", range(6))
def test_torchs_own_samples(fusion, needs_triton, placement):
    names = ["gather", "nn.functional.max_pool2d", "bitwise_xor", "nn.Softplus", "flip", "lerp"]
    plans = [run(fusion, "ops", seed=placement, name=names[placement - turn]) for turn in (0, 3)]
    assert any(map(has_block_kernel, plans))


@pytest.mark.parametrize(
    "name", ["transformers/qwen3", "timm/vit_tiny_patch16_224", "torchvision/vit_b_32"]
)
def test_a_models_training_step(fusion, needs_triton, name):
    pytest.importorskip(name.partition("/")[0])
    plan = run(fusion, "models", name=name)
    assert any("_blk_" in kernel.name for kernel in plan.graphs[-1].kernels)


VIEWS = ("t", "reshape", "expand", "permute", "select", "split", "unbind", "diagonal", "as_strided")


@pytest.mark.parametrize("name", [*VIEWS, "cat", "sum", "topk", "nonzero", "index_add"])
def test_an_op_alone(fusion, name):
    run(fusion, "alone", name=name, seed=len(name))


@pytest.mark.starts_ranks
@pytest.mark.parametrize(
    ("family", "seeds"),
    [("alone", range(5, 700, 23)), ("irregular", range(20)), ("edges", range(23))],
    ids=["alone", "irregular", "edges"],
)
def test_nothing_fails_only_under_the_fixed_scheduler(h100, family, seeds):
    verdicts = [verdict for seed in seeds for verdict in check(h100, seed, False, family)]
    assert not [f"{x.seed}: {x.details}" for x in verdicts if x.kind == FAILED]
    # From torch 2.16, stock's own top k also differs from eager's in four of `edges`.
    assert sum(verdict.kind == OK for verdict in verdicts) >= 0.65 * len(seeds)
