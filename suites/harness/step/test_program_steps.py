"""A program's whole step: what is in it, what is left out, and what it holds."""

from collections import Counter
from pathlib import Path

import pytest

from fusecheck import FusecheckError, Plan
from fusecheck.golden import store
from fusecheck.plan.launch import REPLAYED, SYNCS
from fusecheck.program.request import ProgramRequest
from fusecheck.program.run import run_program
from fusecheck.report.diff import diff
from fusecheck.report.html import plan_page
from fusecheck.report.terminal import explanation
from suites.extended import sampled
from suites.harness.conftest import ROOT

pytestmark = pytest.mark.starts_ranks
SAMPLES = Path(__file__).parents[1] / "samples" / "programs"
WEIGHTS = 4 * (2049 * 4096 + 4097 * 8192)


@pytest.fixture(scope="module")
def record(h100):
    def record(name, *words, steps=None, allow_eager=False, **options):
        program = ProgramRequest.of(
            [SAMPLES / name, *words], "stock", steps, allow_eager=allow_eager
        )
        return run_program(h100, program, **options)

    return record


@pytest.fixture(scope="module")
def usual(record):
    return record("steps.py", steps=2, world_size=2)


def ops(plan):
    return Counter(launch.ops[0] for launch in plan.ranks[0].launched())


def problem_of(folder, before, after):
    store.update(folder / "golden.txt", before)
    return store.check(folder / "golden.txt", after)[0]


def test_a_step_has_the_optimiser_and_ddps_buckets(usual):
    step = usual.ranks[0].step
    buckets = [x for x in step.in_order() if x.launch and x.launch.kind == "collective"]
    assert [(x.launch.ops, x.overlapped) for x in buckets] == [
        (["all_reduce"], True),
        (["all_reduce"], False),
    ]
    assert sum(x.launch.bytes for x in buckets) == 2 * WEIGHTS
    assert ops(usual)["_fused_adamw_"] == 1 and ops(usual)["randn"] == 2
    assert [graph.calls for graph in usual.graphs] == [2, 2]
    assert not step.unseen and not usual.invented


def test_the_peak_is_told_by_kind(usual):
    kinds = usual.ranks[0].step.memory.by_kind
    for kind, copies in {"parameters": 1, "optimiser state": 2, "communication buffers": 1}.items():
        assert kinds[kind] == pytest.approx(copies * WEIGHTS, rel=0.02)
    assert kinds["gradients"] >= WEIGHTS and sum(kinds.values()) == usual.step.peak_bytes
    assert usual.step.peak_bytes < usual.step.reserved_bytes and usual.step.fits
    assert usual.to_json()["step"]["peak_bytes"] == usual.step.peak_bytes
    assert "in optimiser state, from" in explanation(usual)


def test_set_up_and_evaluation_are_left_out(record, usual, tmp_path, capfd):
    plan = record("steps.py", "evaluation", steps=4, world_size=2)
    assert problem_of(tmp_path, usual, plan) is None
    assert plan.step.peak_bytes == pytest.approx(usual.step.peak_bytes, rel=0.01)
    assert "launches of evaluation" in plan.ranks[0].step.left_out[0]
    assert capfd.readouterr().out.split()[-1] == str(plan.step.peak_bytes)


def test_a_first_step_has_the_memory_of_a_later_one(record, usual):
    plan = record("steps.py", steps=1)
    assert plan.step.peak_bytes == pytest.approx(usual.step.peak_bytes, rel=0.01)
    assert not ops(plan).keys() & {"to_gpu", "zeros_like", "zeros"}


EDITS = [
    ("always_reduces", "4x all_reduce"),
    ("unfused", "addcdiv_"),
    ("hook", "all_reduce"),
    ("only_rank_0_compiles", "nothing is compiled any more"),
]


@pytest.mark.parametrize(("edit", "told"), sampled(EDITS, EDITS[0], EDITS[-1]))
def test_a_slower_step_is_a_regression(record, usual, tmp_path, edit, told):
    after = record("steps.py", edit, steps=2, world_size=2)
    assert problem_of(tmp_path, usual, after).startswith("regression")
    assert (change := diff(usual, after)).regressed and told in str(change)


def test_a_middle_rank_that_differs_joins_the_plan(record):
    plan = record("steps.py", "rank_2_clips", steps=1, world_size=8)
    assert [rank.rank for rank in plan.ranks] == [0, 2, 7]
    assert not any("nor traced" in note for note in plan.notes)
    assert "_foreach_norm" in str(plan).partition("further, ")[2]


def test_generation_gets_its_step_from_what_repeats(record, tmp_path):
    short = record("generate.py", "4", allow_eager=True)
    endless = record("generate.py", str(1 << 40), allow_eager=True, steps=2, timeout=300)
    assert ops(short) == {"mm": 6, "mul": 6, "copy_": 1, "argmax": 1, "to_host": 1}
    assert SYNCS in [*short.ranks[0].launched()][-1].traits
    assert problem_of(tmp_path, short, endless) is None
    assert any(note.startswith("stopped after") for note in endless.notes)
    short.save(tmp_path / "plan.json")
    assert "none of them compiled" in plan_page(Plan.load(tmp_path / "plan.json"))


def test_a_marker_ends_a_step_and_a_cuda_graph_counts_when_it_is_replayed(record):
    plan = record("generate.py", "99", "marked", "cuda_graph", allow_eager=True, steps=2)
    matmuls = [launch for launch in plan.ranks[0].launched() if launch.is_matmul]
    assert [launch.traits for launch in matmuls] == [[REPLAYED]] * 12
    assert (plan.ranks[0].steps, plan.ranks[0].step.found_by) == (2, "marker")


def test_a_step_that_compiles_nothing_must_be_asked_for(record):
    with pytest.raises(FusecheckError, match=r"(?s)nothing was compiled.*--allow-eager"):
        record("generate.py", "2")


def test_ddps_own_reducer_runs_with_each_of_its_options(record, capfd):
    record("ddp_ways.py", world_size=2, allow_eager=True)
    assert capfd.readouterr().out.count("works:") == 8


ON_AN_H100 = [
    ("resnet fp16 sgd", 1_713_841_152, 1_950_351_360),
    ("gpt autocast compile fused", 2_554_469_888, 2_652_897_280),
    ("llama autocast checkpoint fused", 4_306_838_016, 6_268_387_328),
]
"""Measured with torch 2.11 by `scripts/check_steps.py`."""


@pytest.mark.parametrize(("words", "peak", "reserved"), sampled(ON_AN_H100, ON_AN_H100[0]))
def test_the_memory_is_that_of_a_real_gpu(record, words, peak, reserved):
    plan = record(ROOT / "fixtures/steps/train.py", *words.split(), steps=3, allow_eager=True)
    if plan.release != "2.11":
        pytest.skip("was measured on another release")
    assert plan.step.peak_bytes == pytest.approx(peak, rel=0.01)
    assert plan.step.reserved_bytes == pytest.approx(reserved, rel=0.05)


def test_recording_breaks_no_graph(record, tmp_path):
    (tmp_path / "tied.py").write_text(
        """
import torch
first, second = (torch.nn.Linear(8, 8).cuda() for _ in range(2))
side = torch.cuda.Stream()
def tied(x):
    second.weight = first.weight
    return second(x)
def waits(x):
    side.wait_stream(torch.cuda.current_stream())
    return x + 1
torch.compile(tied, fullgraph=True)(x := torch.ones(8, device="cuda"))
torch.compile(waits)(x)
"""
    )
    assert len(record(tmp_path / "tied.py").graphs) == 2


def test_a_killed_programs_set_up_is_not_taken_for_its_step(record, tmp_path):
    (tmp_path / "killed.py").write_text(
        """
import os, torch
weights = [torch.ones(8, 8).cuda() for _ in range(20)]
torch.compile(lambda x: x + 1)(weights[0])
os._exit(0)
"""
    )
    plan = record(tmp_path / "killed.py")
    assert plan.ranks[0].step is None and plan.graphs[0].calls == 1


def test_released_files_are_compared_on_what_they_hold(usual):
    """Both were written from the same program before there were steps. Never record them again."""
    if usual.release != "2.11":
        pytest.skip("were recorded on another release")
    assert store.check(golden := SAMPLES.parent / "format4.h100.txt", usual) == (None, None)
    assert "the whole step" in store.not_compared(golden, usual)
    change = diff(Plan.load(SAMPLES.parent / "plan_format2.json.gz"), usual)
    assert not change.changes and "capturing it again would add the whole step" in str(change)
