"""Hugging Face models under their own tensor-parallel plans."""

import pytest

pytest.importorskip("transformers", minversion="5.27")

from fixtures.models.transformers_models import tensor_parallel
from fusecheck.common.releases import release_of

LAYERS = 1  # With the embedding and the final norm, one layer has every seam.


@pytest.mark.parametrize(
    ("family", "world_size", "scheduler"),
    [("llama", 8, "fixed"), ("llama", 4, "stock"), ("qwen3", 4, "fixed"), ("qwen3", 8, "stock")],
)
def test_own_plan(fusion, sizes, on_gpu, family, world_size, scheduler):
    params = {"family": family, "layers": LAYERS, **sizes}
    plan = fusion.run(
        tensor_parallel,
        params=params,
        world_size=world_size,
        scheduler=scheduler,
        # The embedding subtracts its first id, and from 2.14 Inductor drops rank 0's `- 0`.
        ranks_may_differ=release_of(fusion.release) >= (2, 14),
    )
    # The embedding, two in each layer, and the logits.
    plan.assert_collectives(*["all_reduce"] * (1 + 2 * LAYERS), "all_gather")
    plan.assert_fused("silu", "mul")
    plan.assert_fused("pow", "mean")
    if on_gpu:
        fusion.assert_golden(plan)
