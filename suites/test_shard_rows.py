"""A reduction and its pointwise consumer fuse whatever expression counts the rows."""

import pytest

from fixtures.defects.shards import norm_after_prefix, shard_norm_quant, unbacked_norm_quant
from suites.releases import releases
from suites.repairs import check_results, under

pytestmark = pytest.mark.parametrize("scheduler", ["stock", "fixed"])

DIVISION = ["2.8", "2.9", "2.10"]
# For each row count and batch size, the releases on which stock splits the seam.
SPLITS = {
    ("floor", None): DIVISION,
    ("ceil", None): DIVISION,
    ("nested", None): DIVISION,
    ("floor", 3): DIVISION,
    ("last", None): ["2.8", "2.9"],
    ("last", 3): ["2.8", "2.9", "2.12", "2.13"],
}


def check_seam(fusion, plan, defect, releases):
    with fusion.known_defect(
        defect, releases=releases, when=plan.scheduler == "stock" and plan.device != "cpu"
    ):
        plan.assert_fused("mean", "clamp")
        assert [len(graph.kernels) for graph in plan.graphs] == [1]
    fusion.assert_golden(plan)


@pytest.mark.parametrize(("rows", "batch"), SPLITS, ids=lambda value: str(value).lower())
def test_backed_rows(fusion, sizes, on_gpu, rows, batch, scheduler):
    with fusion.known_defect(
        "the seam is fused over the last rank's rows, and then fails to compile",
        releases=["2.12", "2.13"],
        when=(rows, batch, scheduler) == ("last", None, "stock") and on_gpu,
        raises="CantSplit",
    ):
        params = {"rows": rows, "batch": batch, **sizes}
        plan = fusion.run(shard_norm_quant, params=params, scheduler=scheduler)
        check_seam(fusion, plan, "the seam splits over a symbolic row count", SPLITS[rows, batch])


def test_unbacked_rows(fusion, sizes, scheduler):
    with fusion.known_defect(
        "the seam fails to compile over an unbacked row count",
        releases=["2.8"],
        when=scheduler == "stock",
        raises="data-dependent expression",
    ):
        plan = fusion.run(unbacked_norm_quant, params=sizes, scheduler=scheduler)
        defect = "the seam becomes three kernels over an unbacked row count"
        check_seam(fusion, plan, defect, releases("2.9"))


def test_rows_that_are_spelled_in_two_ways(fusion, needs_triton, scheduler):
    defect, failing = "equal row counts are taken for different", releases("2.11", "2.11")
    workload = under(scheduler, norm_after_prefix)
    check_results(
        fusion, workload, {}, scheduler, defect, failing, raises="AssertionError|CantSplit"
    )
