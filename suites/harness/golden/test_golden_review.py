"""From a failed golden check to an accepted one: review, labels, summaries and CI."""

import io
import json
import subprocess

import pytest
from markdown_it import MarkdownIt

from fusecheck import cli
from fusecheck.golden import store
from fusecheck.golden.markdown import summary
from fusecheck.golden.verdict import Proposal, Verdict
from suites.harness.plans import INSTALLED, fused, split

pytestmark = pytest.mark.starts_ranks

TESTS = """
import pytest
from suites.harness.plans import INSTALLED, fused, split

def test_worse(fusion):
    fusion.assert_golden(split(torch=INSTALLED))

def test_better(fusion):
    fusion.assert_golden(fused(torch=INSTALLED))

def test_better_or_not(fusion):
    plan = fused(torch=INSTALLED)
    plan.graphs[0].allocations += 1
    fusion.assert_golden(plan)

@pytest.mark.xfail(strict=True)
def test_expected(fusion):
    fusion.assert_golden(split(torch=INSTALLED))
"""


@pytest.fixture
def golden(project):
    """Three tests whose plans have changed, and one that is meant to fail."""
    project.makepyfile(test_a=TESTS)
    folder = project.path / "golden" / "test_a"
    for name, plan in {"worse": fused, "better": split, "better_or_not": fused}.items():
        store.update(folder / f"test_{name}.h100.txt", plan(torch=INSTALLED))
    store.update(folder / "test_worse.h100.txt", fused(torch="1.0.0"))
    return folder


@pytest.fixture
def fusecheck(capsys, monkeypatch):
    def run(*words, typed="", status=0):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        assert cli.main(words) == status
        return "".join(capsys.readouterr())

    return run


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if "cache" not in str(path.parent)}


def labels(fusecheck):
    changes = json.loads(fusecheck("review", "--json"))["changes"]
    return {change["test"].partition("::")[2]: change["label"] for change in changes}


@pytest.mark.parametrize("options", [[], ["-n2"]])
def test_changes_are_labelled_and_reviewed_one_by_one(project, golden, fusecheck, options):
    before = contents(golden)
    result = project.runpytest_subprocess(*options)
    result.assert_outcomes(failed=3, xfailed=1)
    result.stdout.fnmatch_lines(
        ["fusecheck: target *", "*review` has 1 regression, 1 improvement*"]
    )
    assert contents(golden) == before
    assert labels(fusecheck) == {
        "test_worse": "regression",
        "test_better": "improvement",
        "test_better_or_not": "neutral",
    }

    shown = fusecheck("review", typed="what?\nr\na\ns\n")
    assert "[1/3] regression: test_a.py::test_worse (h100)" in shown
    assert "+  pointwise  [n x 8] add, clamp" in shown
    assert shown.endswith("1 accepted, 1 rejected, 1 pending\n")
    changed = [path.name for path, text in contents(golden).items() if text != before[path]]
    assert changed == ["test_better.h100.txt"]
    assert store.check(golden / changed[0], fused(torch=INSTALLED)) == (None, None)


def test_a_script_chooses_by_test_and_by_label(project, golden, fusecheck):
    project.runpytest_subprocess()
    assert fusecheck("review").endswith("0 accepted, 0 rejected, 3 pending\n")  # No input.
    assert "no pending change has 'wrose'" in fusecheck("review", "--accept", "wrose", status=2)
    assert "1 accepted" in fusecheck("review", "--accept", "test_a.py::test_better")
    assert "1 accepted" in fusecheck("review", "--accept", "--label=regression")
    assert store.read(golden / "test_worse.h100.txt").plans["1.0"] == str(fused())
    assert "test_better_or_not" in fusecheck("review", "--list")
    assert "1 rejected, 0 pending" in fusecheck("review", "--reject")
    project.runpytest_subprocess().assert_outcomes(passed=2, failed=1, xfailed=1)


def test_an_outdated_change_is_never_accepted(project, golden, fusecheck):
    project.runpytest_subprocess()
    theirs = fused(torch=INSTALLED)
    theirs.launches[0].bytes = 7
    store.update(golden / "test_worse.h100.txt", theirs)
    assert "has changed since the test ran" in fusecheck("review", "--accept", "worse", status=1)
    assert store.check(golden / "test_worse.h100.txt", theirs) == (None, None)

    project.makepyfile(test_a=TESTS.replace("fusion.assert_golden(split(", "assert not (split("))
    project.runpytest_subprocess("-k", "worse")
    assert list(labels(fusecheck)) == ["test_better", "test_better_or_not"]


def test_inline_expectations_are_reviewed_too(project, fusecheck):
    source = project.makepyfile(
        test_a='''
        from suites.harness.plans import fused, split

        def test_worse(fusion):
            fusion.assert_inline(split(), """reduction: add, clamp, mean""")

        def test_number(fusion):
            fusion.assert_inline(2, "1")

        def test_last(fusion):
            fusion.assert_inline(3, "")

        def test_as_released(fusion):
            fusion.assert_inline(split(), """\\
        reduction: add, mean
        pointwise: add, clamp""")
        '''
    )
    project.runpytest_subprocess().assert_outcomes(passed=1, failed=3)
    assert labels(fusecheck)["test_worse"] == "regression"
    for test in ("worse", "number"):  # The first moves the second.
        assert "1 accepted" in fusecheck("review", "--accept", test)
    source.write_text(source.read_text().replace("(3,", "(4,"))
    assert "was edited since" in fusecheck("review", "--accept", status=1)
    project.runpytest_subprocess().assert_outcomes(passed=3, failed=1)


def test_in_ci_nothing_is_written_unless_an_option_insists(project, golden, fusecheck, monkeypatch):
    before = contents(golden)
    monkeypatch.setenv("CI", "true")
    monkeypatch.setenv("EXPECTTEST_ACCEPT", "1")
    project.runpytest_subprocess("--golden-summary=out/plans.md").assert_outcomes(
        failed=3, xfailed=1
    )
    assert "1 regression, 1 improvement, 1 neutral" in (project.path / "out/plans.md").read_text()
    for option in ("--update-golden", "--prune-golden"):
        refused = project.runpytest_subprocess(option)
        assert refused.ret == pytest.ExitCode.USAGE_ERROR
        refused.stderr.fnmatch_lines([f"*CI is set, so {option} writes nothing*--write-in-ci*"])
    assert not (project.path / ".fusecheck").exists()

    monkeypatch.delenv("EXPECTTEST_ACCEPT")
    project.runpytest_subprocess("--write-in-ci")
    assert "CI is set" in fusecheck("review", "--accept", status=2)
    assert contents(golden) == before
    project.runpytest_subprocess("--update-golden", "--write-in-ci", "-k", "worse")
    assert store.check(golden / "test_worse.h100.txt", split(torch=INSTALLED)) == (None, None)
    assert "test_worse" not in labels(fusecheck)


def test_a_summary_tells_what_a_branch_did_to_the_golden_files(project, golden, fusecheck):
    def git(*words):
        identity = "-c", "user.name=a", "-c", "user.email=a@example.org"
        subprocess.run(["git", *identity, *words], check=True, capture_output=True)

    git("init", "-b", "main")
    git("add", "golden")
    git("commit", "-m", "Start")
    assert "no plan changed" in fusecheck("summary", "--base=main")
    git("checkout", "-b", "work")
    for release in ("1.0.0", INSTALLED):
        store.update(golden / "test_worse.h100.txt", split(torch=release))
    git("commit", "-am", "Split")
    store.update(golden / "test_new.h100.txt", fused())
    (golden / "test_better.h100.txt").unlink()
    (golden / "notes.txt").write_text("Not a plan.")
    text = fusecheck("summary", "--base=main")
    assert text.startswith("### fusecheck: 1 regression, 2 neutral changes\n")
    assert f"test_worse.h100.txt ` | 1.0, {fused(torch=INSTALLED).release} | this kernel sp" in text
    assert "a new plan" in text and "the plan was removed" in text
    assert "cannot compare with 'mian'" in fusecheck("summary", "--base=mian", status=2)


def test_a_test_id_stays_text_in_a_summary():
    odd = "t[`|<img src=x>``\n# @all [a](b)]"
    change = Proposal("t.h100.txt", "2.11", None, "", Verdict("neutral", "new", [odd], "+```"), odd)
    page = MarkdownIt("commonmark").enable("table").render(summary([change]))
    assert page.count("<td>") == 5
    assert not any(tag in page for tag in ("<img", "<h1", "<a "))
    assert page.rstrip().endswith("</details>")
    assert len(summary([change] * 5000)) < 65536
