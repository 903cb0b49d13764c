import subprocess
import sys
from pathlib import Path

import pytest

from fusecheck import FusecheckError, Plan, UsageError
from fusecheck.plan import filecheck
from suites.harness.plans import SEAM, fused, graph, plan, split


def test_a_split_names_both_kernels_and_the_output_code():
    fused().assert_fused("mean", "clamp")
    with pytest.raises(AssertionError) as failure:
        split().assert_fused("mean", "clamp")
    *lines, code = str(failure.value).splitlines()
    assert [line.split()[0] for line in lines[1:]] == ["reduction", "pointwise"]
    assert Path(code.removeprefix("output code: ")).read_text() == "call()"


def test_not_fused_is_the_opposite_claim():
    split().assert_not_fused("mean", "clamp")
    with pytest.raises(AssertionError, match="are fused in"):
        fused().assert_not_fused("mean", "clamp")


@pytest.mark.parametrize("claim", [Plan.assert_fused, Plan.assert_not_fused])
def test_a_claim_about_no_pair_fails(claim):
    with pytest.raises(AssertionError, match="no launch computes 'clmp'; did you mean 'clamp'"):
        claim(fused(), "mean", "clmp")
    with pytest.raises(AssertionError, match="no clamp feeds a mean"):
        claim(fused(), "clamp", "mean")


def test_ops_of_different_layers_are_no_pair_but_one_split_layer_fails():
    ops = {**SEAM, "mm": ["clamp"], "add#2": ["mm", "add"], "mean#2": ["add#2"]}
    ops["clamp#2"] = ["mean#2", "add#2"]
    first = "reduction add mean clamp", "extern mm"
    plan(graph(ops, *first, "reduction add#2 mean#2 clamp#2")).assert_fused("mean", "clamp")
    with pytest.raises(AssertionError, match="not fused"):
        halves = "reduction add#2 mean#2", "pointwise clamp#2"
        plan(graph(ops, *first, *halves)).assert_fused("mean", "clamp")


def test_a_call_between_two_ops_keeps_them_apart():
    ops = {"mean": [], "all_reduce": ["mean"], "clamp": ["all_reduce"]}
    apart = plan(graph(ops, "reduction mean", "collective all_reduce", "pointwise clamp"))
    apart.assert_not_fused("mean", "clamp")
    apart.assert_not_fused("all_reduce", "clamp")


def test_claims_hold_for_every_rank():
    uneven = plan(*fused().graphs, *fused().graphs, *split().graphs)
    with pytest.raises(AssertionError, match="on rank 2, expected 1 kernel, found 2"):
        uneven.assert_kernel_count(1)
    with pytest.raises(AssertionError, match=r"rank 2 \(\+\) against ranks 0, 1 \(-\)"):
        uneven.assert_ranks_agree()


def test_counts_leave_out_calls():
    ops = {"mm": [], "all_gather_into_tensor": [], "relu": []}
    mixed = plan(graph(ops, "extern mm", "collective all_gather_into_tensor", "pointwise relu"))
    mixed.assert_kernel_count(1)
    mixed.assert_kernel_count(1, kind="extern")
    mixed.assert_collectives("all_gather")
    for wrong in ([], ["all_reduce"], ["all_gather", "all_gather"]):
        with pytest.raises(AssertionError, match="expected the collectives"):
            mixed.assert_collectives(*wrong)
    with pytest.raises(AssertionError, match="no backward graph was compiled"):
        mixed.assert_kernel_count(0, phase="backward")
    with pytest.raises(UsageError, match="did you mean 'reduction'"):
        mixed.assert_kernel_count(0, kind="reducton")


def test_allocations():
    fused().assert_allocations(2)
    fused().assert_allocations(at_most=3)
    with pytest.raises(AssertionError, match="at most 1 allocation, found 2"):
        fused().assert_allocations(at_most=1)
    with pytest.raises(AssertionError, match="expected 3 allocations, found 2"):
        fused().assert_allocations(3)


def test_code_of_one_launch():
    split().launch("clamp").assert_code("CHECK: clamp\nCHECK-NOT: mean")
    with pytest.raises(AssertionError, match="no match for 'CHECK: mean'"):
        split().launch("clamp").assert_code("CHECK: mean")
    with pytest.raises(AssertionError, match="expected one launch with add, found 2"):
        split().launch("add")


CODE = "a = load(x)\nb = load(y)\nc = sum(a,  b)\nstore(c)\n"


@pytest.mark.parametrize(
    ("checks", "holds"),
    [
        ("CHECK: load\nCHECK: store", True),
        ("CHECK: store\nCHECK: load", False),
        ("CHECK-COUNT-2: load(\nCHECK-NOT: load(", True),
        ("CHECK-COUNT-3: load(", False),
        ("CHECK: load(x)\nCHECK-NOT: sum\nCHECK: store", False),
        ("CHECK: load(y)\nCHECK-NEXT: sum", True),
        ("CHECK: load(x)\nCHECK-NEXT: sum", False),
        ("CHECK: sum\nCHECK-SAME: a, b", True),
        ("CHECK: sum\nCHECK-SAME: store", False),
        ("CHECK-DAG: load(y)\nCHECK-DAG: load(x)\nCHECK: sum", True),
        ("CHECK-DAG: load(x)\nCHECK-DAG: load(x)", False),
        (r"CHECK: {{\w}} = load({{[xy]}})", True),
        (r"CHECK: {{\b(?:c|d)\s+=\s[\w\]]+}}(", True),
        (r"CHECK-NOT: {{\w}} = sum", False),
        ("CHECK: {{[[:alpha:]]}} = load", True),
        ("CHECK-NOT: {{[[:alpha:]]+}} = load", False),
        ("CHECK: [[A:[a-z]]] = load(x)\nCHECK: sum([[A]],", True),
        (r"CHECK: [[A:\w]] = load(x)" "\nCHECK: store([[A]])", False),
        ("CHECK: [[A:[a-z]]] = sum\nCHECK-NOT: store([[A]])", False),
        ("CHECK-DAG: a = load(x)\nCHECK-DAG: load(x)", False),
        ("CHECK: a =\nCHECK-NEXT: load", False),
        ("CHECK: load(x){{[^z]*}}store", False),
        (r"CHECK: load(x){{\s+}}b", False),
    ],
)
def test_filecheck(checks, holds):
    assert (filecheck.mismatch(checks, CODE) is None) == holds


@pytest.mark.parametrize(
    "checks", ["", "load", "CHECK-NOPE: load", "CHECK: {{(}}", "CHECK-NEXT: b", r"CHECK: {{\Aa}}"]
)
def test_a_malformed_check_cannot_pass(checks):
    with pytest.raises(UsageError):
        filecheck.mismatch(checks, CODE)


def test_a_saved_plan_opens_without_torch(tmp_path):
    path = tmp_path / "plan.json"
    split().save(path)
    assert Plan.load(path) == split()
    program = (
        f"import sys; sys.path[:0] = {sys.path!r}; import fusecheck, fusecheck.plugin;"
        f"fusecheck.Plan.load({str(path)!r}).assert_kernel_count(2); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
    path.write_text('{"format": 1}')
    with pytest.raises(FusecheckError, match="is not a saved plan: it lacks"):
        Plan.load(path)
