"""A step that may be slower must not pass, and a failure must not look like a regression."""

import dataclasses
import gzip
import json
import sys
from unittest import mock

import pytest

from fusecheck import FusecheckError, Plan, cli
from fusecheck.cli.sides import Compiler
from fusecheck.cli.sources import read_plan
from fusecheck.golden.format import Golden
from fusecheck.golden.verdict import judge_against
from fusecheck.plan.launch import UNALIGNED
from fusecheck.plan.step import Inputs
from fusecheck.report.diff import diff
from fusecheck.report.profiles import beside_plan
from suites.harness.plan.test_playout import collective, matmul, plan, rank
from suites.harness.plans import fused, split, step
from suites.harness.profiler.test_profiles import CLIP


def with_inputs(made, elements):
    made.step.inputs = Inputs(2, elements)
    return made


def sized(megabytes):
    made = step(("exp@loss", megabytes))
    with_inputs(made.ranks[0], megabytes)
    return made


def test_other_sizes_do_not_excuse_a_graph_break():
    after = sized(101)
    assert not diff(sized(100), after).regressed
    after.ranks[0].graph_breaks.append("print")
    assert diff(sized(100), after).regressed


def test_other_sizes_do_not_excuse_a_slower_argument():
    def stepping(rows, **arguments):
        return plan(with_inputs(rank(matmul(rows, arguments=arguments)), rows))

    before = stepping(8192, use_fast_accum="True")
    assert not diff(before, stepping(16384, use_fast_accum="True")).regressed
    assert diff(before, stepping(16384)).regressed
    assert "cannot tell whether the step is slower" in diff(before, stepping(8320)).text()


def test_pointers_that_other_sizes_leave_unaligned_are_no_regression():
    def unaligned(made):
        made.launches[0].add_trait(UNALIGNED)
        return made

    assert diff(sized(100), unaligned(sized(100))).regressed
    assert not diff(sized(100), unaligned(sized(99))).regressed


def test_other_sizes_on_one_rank_do_not_excuse_more_work_on_another():
    def stages(rows, matmuls):
        last = rank(*(matmul() for _ in range(matmuls)), number=1)
        return plan(with_inputs(rank(matmul(rows)), rows), with_inputs(last, 1), world_size=2)

    assert not diff(stages(4096, 1), stages(16384, 1)).regressed
    assert diff(stages(4096, 1), stages(4224, 3)).regressed


def test_a_step_that_is_no_longer_seen_whole_is_no_improvement():
    before, after = plan(rank(matmul(), matmul())), plan(rank(matmul()))
    golden = Golden({"2.11": str(before)})
    assert judge_against(golden, "2.11", after).label == "improvement"
    after.ranks[0].step.is_partial, after.ranks[0].step.unseen = True, ["a replay"]
    verdict = judge_against(golden, "2.11", after)
    assert verdict.label == "neutral" and "partly unseen" in verdict.reasons[0]


def test_a_step_that_was_partly_unseen_before_is_no_improvement_either():
    before, after = plan(rank(matmul(), matmul())), plan(rank(matmul()))
    for side in (before, after):
        side.ranks[0].step.is_partial, side.ranks[0].step.unseen = True, ["a replay"]
    found = diff(before, after)
    assert found.verdict == "neutral" and "partly unseen" in found.text()


def test_unmarked_traces_of_two_and_three_steps_give_no_verdict(tmp_path, capsys):
    events = json.loads(gzip.decompress(CLIP.read_bytes()))["traceEvents"]
    kernels = [x for x in events if x.get("cat") == "kernel"]
    period = max(x["ts"] + x["dur"] for x in kernels) - min(x["ts"] for x in kernels)
    for steps in (2, 3):
        repeated = [x | {"ts": x["ts"] + at * period} for at in range(steps) for x in kernels]
        (tmp_path / f"{steps}.json").write_text(json.dumps({"traceEvents": repeated}))
    two, three = (str(tmp_path / f"{steps}.json") for steps in (2, 3))
    assert [cli.main(["diff", *x]) for x in ((three, two), (two, three), (two, two))] == [2, 2, 0]
    assert "different numbers of steps" in capsys.readouterr().err


def test_a_profile_must_have_each_rank_that_differs():
    def doubts(last):
        stages = plan(rank(matmul()), rank(last, number=1), world_size=2)
        return [x for x in beside_plan(stages, read_plan(str(CLIP))).doubts if "rank 1" in x]

    assert doubts(collective()) and not doubts(matmul())


def test_a_regression_fails_although_nobody_reads_the_report(tmp_path, monkeypatch):
    fused().save(before := tmp_path / "before.json")
    split().save(after := tmp_path / "after.json")
    monkeypatch.setattr(sys, "stdout", mock.Mock(write=mock.Mock(side_effect=BrokenPipeError)))
    assert cli.main(["diff", str(before), str(after)]) == 1


@pytest.mark.parametrize(
    ("error", "status"), [(FusecheckError, 2), (OSError, 2), (ZeroDivisionError, 3)]
)
def test_a_failure_is_no_verdict_and_leaves_no_old_report(tmp_path, monkeypatch, error, status):
    monkeypatch.setattr(Compiler, "plan", mock.Mock(side_effect=error("<b>opensesame12")))
    comment, page = tmp_path / "report.md", tmp_path / "report.html"
    for path in (comment, page):
        path.write_text("no regression")
    words = ["--target=h100", "--param=hub_token=opensesame12", "model.py:layer"]
    assert cli.main(["diff", f"--markdown={comment}", f"--html={page}", *words]) == status
    for text in (comment.read_text(), page.read_text()):
        assert "no verdict" in text and "opensesame12" not in text
    assert "<b>" not in page.read_text()


def test_the_report_tells_that_a_program_has_failed():
    note = "the program failed on rank 0 after 1 step: out of data"
    after: Plan = dataclasses.replace(sized(100), notes=[note])
    assert note in diff(sized(100), after).text()


def test_fewer_launches_in_a_log_are_no_improvement():
    log = dataclasses.replace(fused(), target="imported")
    assert diff(split(), log).verdict == "neutral"


def test_a_step_that_one_way_of_pricing_finds_slower_does_not_pass():
    def stages(matmuls):
        first = rank(*(matmul() for _ in range(matmuls)), collective("send", peer=1))
        last = rank(collective("recv_", peer=0), number=1)
        last.step.found_by = ""
        return plan(first, last, world_size=2)

    assert not diff(stages(1), stages(1)).changes
    with pytest.raises(FusecheckError, match="the step may be slower"):
        diff(stages(1), stages(3))
