"""A reduction and its pointwise consumer fuse whatever expression counts the rows."""

import pytest
import torch

from fixtures.shards import ROWS, shard_norm_quant, unbacked_norm_quant
from fusecheck import RankError

schedulers = pytest.mark.parametrize("scheduler", ["stock", "fixed"])


@schedulers
@pytest.mark.parametrize(
    ("rows", "batch"), [*((rows, None) for rows in ROWS), ("floor", 3), ("last", 3)]
)
def test_backed_rows(fusion, sizes, on_gpu, rows, batch, scheduler):
    params = {"rows": rows, "batch": batch, **sizes}
    plan = fusion.run(shard_norm_quant, params=params, scheduler=scheduler)
    with fusion.known_defect(
        "the seam splits over a symbolic row count",
        releases=["2.8", "2.9"],
        when=scheduler == "stock" and on_gpu,
    ):
        plan.assert_fused("mean", "clamp")
        plan.assert_kernel_count(1)
    fusion.assert_golden(plan)


@schedulers
def test_unbacked_rows(fusion, sizes, on_gpu, scheduler):
    if scheduler == "stock" and torch.__version__.startswith("2.8."):
        with pytest.raises(RankError, match="data-dependent expression"):
            fusion.run(unbacked_norm_quant, params=sizes)
        return
    plan = fusion.run(unbacked_norm_quant, params=sizes, scheduler=scheduler)
    with fusion.known_defect(
        "the seam becomes three kernels over an unbacked row count",
        releases=["2.9", "2.10", "2.11"],
        when=scheduler == "stock" and on_gpu,
    ):
        plan.assert_fused("mean", "clamp")
        plan.assert_kernel_count(1)
    fusion.assert_golden(plan)
