import json
import sys

import pytest

from fusecheck import cli
from fusecheck.plan import Access, Missed
from fusecheck.report.diff import diff
from suites.harness.conftest import ROOT
from suites.harness.plans import SEAM, fused, graph, plan, split


def explained_split():
    after = split()
    accesses = [Access(0, "write", "i0", {}, "a.py:3: mean()"), Access(1, "read", "i0", {}, None)]
    miss = Missed("symbolic_size", "n // 4 is odd", 8, True, False, [0, 1], "float32[n]", accesses)
    after.graphs[0].missed.append(miss)
    return after


def test_a_split_is_told_with_its_cause_and_cost(tmp_path, capsys):
    fused().save(before := tmp_path / "before.json")
    explained_split().save(after := tmp_path / "after.json")
    assert cli.main(["diff", str(before), str(after)]) == 1
    text = capsys.readouterr().out
    assert "regression: this kernel split into 2, costing 1.0 kB" in text
    assert "because (symbolic_size): n // 4 is odd\n    a.py:3: mean()" in text
    assert cli.main(["diff", str(after), str(before), "--json"]) == 0
    (change,) = json.loads(capsys.readouterr().out)["changes"]
    assert change["verdict"] == "improvement"


def test_renaming_is_no_change():
    renamed = fused()
    renamed.launches[0].name, renamed.graphs[0].code = "triton_other_7", "other()"
    assert diff(fused(), renamed).changes == []


def test_reordering_is_no_regression():
    ops = {"sin": [], "cos": [], "mm": []}
    launches = "pointwise sin", "extern mm", "pointwise cos"
    changes = diff(plan(graph(ops, *launches)), plan(graph(ops, *reversed(launches))))
    assert [change.verdict for change in changes.changes] == ["neutral"]


def test_the_same_split_in_every_layer_is_told_once():
    ops = {**SEAM, "mm": []}
    before = plan(graph(ops, *["reduction add mean clamp", "extern mm"] * 30))
    after = plan(graph(ops, *["reduction add mean", "pointwise add clamp", "extern mm"] * 30))
    assert [(x.verdict, x.times) for x in diff(before, after).changes] == [("regression", 30)]


@pytest.mark.parametrize(
    "worsen",
    [
        lambda after: setattr(after.launches[0], "bytes", 10**8),
        lambda after: setattr(after.graphs[0], "peak_bytes", 128),
        lambda after: after.ranks[0].graph_breaks.append("print"),
        lambda after: after.graphs.append(after.graphs[0]),
    ],
    ids=["traffic", "memory", "graph break", "recompile"],
)
def test_other_regressions(worsen):
    worsen(after := fused())
    assert diff(fused(), after).regressed
    assert not diff(after, fused()).regressed


def test_a_change_on_one_rank_names_it():
    changes = diff(plan(*fused().graphs * 2), plan(*fused().graphs, *split().graphs))
    assert "regression on rank 1: this kernel split" in str(changes)


@pytest.mark.starts_ranks
@pytest.mark.extended
def test_one_workload_under_two_settings_and_two_pythons(command):
    workload = f"{ROOT}/fixtures/defects/shards.py:unbacked_norm_quant"
    result = command(
        *("diff", workload, "--target=h100", "--param=tokens=[64]", "--scheduler=fixed"),
        *("--after-config=max_fusion_size=1", f"--after-python={sys.executable}"),
    )
    assert result.ret == 1
    result.stdout.fnmatch_lines(["regression: this kernel split into 3*", "*max_fusion_size=1*"])
