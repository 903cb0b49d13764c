"""A project that has an `--update-golden` of its own, and the files of a run that was killed."""

import fcntl

import pytest

pytestmark = pytest.mark.starts_ranks
THEIRS = """
def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true")
    parser.addoption("--require-gpu", type=int, default=0)
"""
TESTS = """
from suites.harness.plans import INSTALLED, fused

def test_ours(fusion):
    fusion.assert_golden(fused(torch=INSTALLED))

def test_theirs(pytestconfig):
    print("theirs is", pytestconfig.getoption("--update-golden"))
    assert pytestconfig.getoption("--require-gpu") == 0
"""


@pytest.mark.parametrize("loaded", ["by its entry point", "by the conftest"])
def test_each_flag_does_its_owners_work(project, monkeypatch, loaded):
    if loaded == "by the conftest":
        monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        project.makeini("[pytest]")
    project.makeconftest(THEIRS + "pytest_plugins = ['fusecheck.plugin']")
    project.makepyfile(TESTS)
    result = project.runpytest_subprocess("--update-golden", "-s")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*theirs is True", "*to accept: * --fusion-update-golden"])
    result = project.runpytest_subprocess(
        "--fusion-update-golden", "--golden-summary", "s.md", "-s"
    )
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["*theirs is False"])
    assert (project.path / "s.md").exists()


def test_a_conftest_that_is_loaded_during_collection(project):
    project.makepyfile(**{"unit/conftest": THEIRS, "unit/test_a": "def test(): assert 1 + 1 == 2"})
    project.runpytest_subprocess().assert_outcomes(passed=1)


def test_the_next_run_removes_what_a_killed_update_left(project):
    project.makepyfile("def test(fusion): fusion.assert_inline(1, '1')")
    left, being_written = (project.path / f".{digit * 32}.tmp" for digit in "01")
    left.write_text("half of a test file")
    with being_written.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        project.runpytest_subprocess().assert_outcomes(passed=1)
    assert (left.exists(), being_written.exists()) == (False, True)
