"""Unused golden files are told apart from those that a run merely did not reach."""

import pytest

from fusecheck.golden import store
from suites.harness.plans import INSTALLED, fused
from suites.harness.torchrun.test_torchrun import torchrun  # noqa: F401

pytestmark = pytest.mark.starts_ranks

PLAN = fused(torch=INSTALLED)
PRELUDE = """
import os, pytest
from suites.harness.plans import INSTALLED, fused
PLAN = fused(torch=INSTALLED)
"""
TESTS = """
def test_first(fusion):
    fusion.assert_golden(PLAN)
    assert "FAIL" not in os.environ
    if "EXIT" in os.environ:
        pytest.exit("enough", returncode=0)
    if "CRASH" in os.environ:
        os._exit(1)
    fusion.assert_golden(PLAN, name="late")

@pytest.mark.skip
def test_marked(fusion): ...

def test_skips(request):
    request.getfixturevalue("fusion")
    pytest.skip()

@pytest.mark.xfail
def test_expected(fusion):
    raise ValueError
"""
NEEDED = [
    "test_a/test_first.h100.txt",
    "test_a/test_first@late.h100.txt",
    "test_a/test_marked.h100.txt",
    "test_a/test_skips@x.h100.txt",
    "test_a/test_expected.h100.txt",
    "test_a/test_gone.cpu.txt",
    "test_b/test_other.h100.txt",
    "test_extra/test_any.h100.txt",
    "test_no_cases/test_each[4].h100.txt",
    "test_ignored/test_any.h100.txt",
]
UNUSED = [
    "deep/test_gone/test_any.h100.txt",
    "test_a/test_first@old.h100.txt",
    "test_a/test_shared.h100.txt",
]


@pytest.fixture
def golden(project):
    project.makepyfile(
        test_a=PRELUDE + TESTS,
        test_b=PRELUDE + "def test_other(fusion): fusion.assert_golden(PLAN)",
        test_extra=PRELUDE + "pytest.importorskip('an_extra_that_is_missing')",
        test_no_cases=PRELUDE + "@pytest.mark.parametrize('n', [])\ndef test_each(fusion, n): ...",
        test_ignored="",
        conftest="collect_ignore = ['test_ignored.py']",
    )
    folder = project.path / "golden"
    for name in NEEDED + UNUSED:
        store.update(folder / name, PLAN)
    for name in ("test_a/test_shared.h100.txt", "test_a/test_on_an_old_torch.h100.txt"):
        store.update(folder / name, fused(torch="1.0.0"))
    (folder / "test_a/notes.h100.txt").write_text("Not a plan.")
    return folder


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.txt")}


@pytest.fixture
def run(project):
    return lambda *options: project.runpytest_subprocess("--fusion-target=h100", *options)


def test_unused_files_are_reported_and_kept(project, golden, run):
    before = contents(golden)
    result = run("--update-golden")
    assert result.ret == 0
    listed = [f"  golden/{name} (torch *)" for name in UNUSED]
    others = [
        "1 unused golden file that only other releases can prune",
        "*an_old_torch*(torch 1.0)",
    ]
    result.stdout.fnmatch_lines(["3 unused golden files *", *listed, *others], consecutive=True)
    project.makepyprojecttoml("[tool.fusecheck]\nunused = 'fail'")
    assert run("-c", "tox.ini").ret == 1
    assert contents(golden) == before


@pytest.mark.parametrize("options", [[], ["-n2"], ["-n2", "--dist=loadgroup", "."]])
def test_pruning_takes_only_this_releases_plans_on_this_device(golden, run, options):
    before = contents(golden)
    result = run("--prune-golden", *options)
    assert result.ret == 0
    result.stdout.fnmatch_lines([f"pruned torch {PLAN.release} from 3 unused golden files"])
    after = contents(golden)
    assert {name for name in before if before[name] != after.get(name)} == set(UNUSED)
    assert list(store.read(golden / UNUSED[2]).plans) == ["1.0"]
    assert not (golden / "deep").exists()


@pytest.mark.parametrize(
    ("variable", "options", "why"),
    [
        (None, ["-k", "not other"], "5 of 6 tests ran"),
        (None, ["-n1", "-k", "not other"], "5 of 6 tests ran"),
        (None, ["--deselect", "test_b.py"], "5 of 6 tests ran"),
        (None, ["test_a.py::test_first", "test_b.py"], "chosen by id"),
        (None, ["test_a.py"], "left out test_b.py"),
        (None, ["--ignore=test_b.py"], "left out test_b.py"),
        (None, ["--lf"], "--last-failed"),
        (None, ["--collect-only"], "0 of 6 tests ran"),
        (None, ["--setup-only"], "2 of 6 tests ran"),
        ("EXIT", [], "0 of 6 tests ran"),
        ("FAIL", ["-x"], "1 of 6 tests ran"),
        ("FAIL", [], "the run failed"),
        ("CRASH", ["-n1"], "a worker crashed"),
    ],
    ids=str,
)
def test_a_partial_or_failed_run_prunes_nothing(golden, run, monkeypatch, variable, options, why):
    if variable:
        monkeypatch.setenv(variable, "1")
    before = contents(golden)
    result = run("--prune-golden", *options)
    result.stdout.fnmatch_lines([f"nothing was pruned*{why}*"])
    result.stdout.no_fnmatch_line("*  golden/*@late*")
    assert contents(golden) == before


@pytest.fixture
def target():
    return "h100"


def test_under_torchrun_a_skip_on_any_rank_keeps_the_file(project, torchrun):  # noqa: F811
    folder = project.path / "golden" / "test_ranks"
    for name in ("used", "skipped", "gone"):
        store.update(folder / f"test_{name}.h100.txt", PLAN)
    tests = """
def test_used(fusion):
    fusion.assert_golden(PLAN)

def test_skipped(fusion):
    if RANK == 1:
        pytest.skip()
"""
    result = torchrun(2, PRELUDE + tests, "--prune-golden")
    assert result.statuses == [0, 0]
    assert sorted(contents(folder)) == ["test_skipped.h100.txt", "test_used.h100.txt"]
