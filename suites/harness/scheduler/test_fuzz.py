"""The generator of random programs, and the command that runs them."""

import os
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from fixtures.generators import random_blocks
from fixtures.generators.general_programs import random_program, source
from fusecheck import RankError
from fusecheck.runner import Mismatch
from fusecheck.targets.checks.compare import FURTHER_THAN_STOCK
from scripts import differential, fuzz, gate
from scripts.differential import Verdict
from scripts.firing import NEEDED

CRASH, WRONG = RankError(0, "it crashed"), Mismatch(0, "it differs")
WORSE = Mismatch(0, f"output {FURTHER_THAN_STOCK}")


def runner_with(run):
    closing = dict.fromkeys(("kill", "close"), lambda: None)
    return SimpleNamespace(target="cuda", run=run, graphs_changed=Counter(), **closing)


def test_a_seed_always_gives_the_same_program_and_seeds_cover_the_ops():
    programs = [source(seed) for seed in range(200)]
    assert programs == [source(seed) for seed in range(200)]
    assert len(set(programs)) == 200
    for sign in (".sum(", ".t()", "cat(", ".add_(", "// 4", "mark_dynamic", "requires_grad=True"):
        assert sum(sign in program for program in programs) >= 5, sign


@pytest.mark.slow
@pytest.mark.parametrize("workload", [random_program, random_blocks.random_blocks])
def test_programs_run_in_eager_and_stay_finite(workload):
    for seed in range(60):
        case = workload(SimpleNamespace(device=torch.device("cpu")), seed)
        for args in (case.args, *case.calls):
            results = case.fn(*args)
            results = results if isinstance(results, tuple) else [results]
            assert all(x.numel() and x.isfinite().all() for x in results), seed


@pytest.mark.parametrize(
    ("errors", "kind"),
    [
        ({"fixed": None}, fuzz.OK),
        ({"fixed": CRASH, "stock": None}, fuzz.FAILED),
        ({"fixed": WRONG, "stock": None}, fuzz.FAILED),
        ({"fixed": WRONG, "stock": CRASH}, fuzz.FAILED),
        ({"fixed": WORSE, "stock": WRONG}, fuzz.FAILED),
        ({"fixed": WRONG, "stock": WRONG}, fuzz.STOCK_TOO),
        ({"fixed": CRASH, "stock": CRASH}, fuzz.STOCK_TOO),
    ],
)
def test_only_a_failure_that_stock_shares_is_excused(errors, kind):
    def run(workload, scheduler, **options):
        if error := errors[scheduler]:
            raise error
        return SimpleNamespace(matches_eager=True, kernels=[])

    (verdict,) = differential.check(runner_with(run), 0, False, "programs")
    assert verdict.kind == kind


@pytest.mark.slow
def test_a_failing_drawn_program_is_shrunk():
    def run(workload, scheduler, params, **options):
        if scheduler == "fixed" and "table[" in params["text"]:
            raise WRONG
        return SimpleNamespace(matches_eager=True, kernels=[])

    verdicts = differential.check(runner_with(run), 0, False, "drawn")
    (failure,) = [verdict for verdict in verdicts if verdict.kind == fuzz.FAILED]
    assert failure.source.count("y = y + ") == 1


def test_jobs_run_at_once_and_do_not_wait_for_each_others_leases(monkeypatch):
    together, folders = threading.Barrier(3, timeout=10), set()

    def run(*args, **options):
        together.wait()
        return SimpleNamespace(matches_eager=True, kernels=[])

    def runner(target, leases):
        folders.add(leases)
        return runner_with(run)

    monkeypatch.setattr(fuzz, "Runner", runner)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    tasks = [("programs", seed) for seed in range(5, 11)]
    verdicts = fuzz.verdicts("cuda", tasks, large=True, jobs=3, seconds=None)
    assert sorted(verdict.seed for verdict in verdicts) == list(range(5, 11))
    assert len(folders) == 3


@pytest.mark.starts_ranks
def test_a_printed_program_is_a_workload(h100, tmp_path):
    file = tmp_path / "seed_3.py"
    file.write_text(source(3))
    assert str(h100.run(f"{file}:program")) == str(h100.run(random_program, params={"seed": 3}))


@pytest.mark.starts_ranks
def test_the_command_reports_each_program(project):
    result = project.run(
        sys.executable, "-m", "scripts.fuzz", "--target=h100", "--seed=3", "--programs=1"
    )
    result.stdout.fnmatch_lines(["*programs 3: ok*", "1 programs*1 match eager*"])
    assert result.ret == 0


@pytest.mark.starts_ranks
def test_the_command_stops_on_time_and_does_not_pass_on_nothing(project):
    result = project.run(sys.executable, "-m", "scripts.fuzz", "--target=h100", "--seconds=0.5")
    result.stdout.fnmatch_lines(["0 programs*"])
    assert result.ret == 1 and result.duration < 10


@pytest.mark.parametrize(
    ("kind", "fixes", "asked", "objection"),
    [
        (fuzz.OK, NEEDED, 1, None),
        (fuzz.FAILED, NEEDED, 1, "Fail only under the fixed scheduler: edges 0."),
        (fuzz.OK, NEEDED[1:], 1, f"Never acted in a program that passed: {NEEDED[0]}."),
        (fuzz.OK, NEEDED, 3, "The time ran out with 2 programs left."),
    ],
)
def test_the_gate_passes_only_if_it_has_seen_everything(kind, fixes, asked, objection):
    found = [Verdict("edges", 0, kind, fixes=Counter(fixes))]
    problems = gate.objections(found, [("edges", seed) for seed in range(asked)])
    assert (problems or [None])[0] == objection
    assert (objection or "none fails only") in gate.page(found, problems, "")
