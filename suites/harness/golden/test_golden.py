import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fusecheck import FusecheckError
from fusecheck.golden import store
from fusecheck.golden.format import Golden
from fusecheck.golden.names import Layout
from suites.harness.plans import fused, split


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "case.h100.txt"
    for plan in (split(torch="2.8.0"), split(torch="2.9.1"), fused(torch="2.11.0+cu130")):
        store.update(path, plan)
    return path


def test_releases_with_one_plan_share_a_section(path):
    headings = [line for line in path.read_text().splitlines() if line.startswith("==")]
    assert headings == ["== torch 2.8, 2.9", "== torch 2.11"]


def test_an_update_touches_only_the_running_release(path):
    assert store.update(path, fused(torch="2.9.0"))
    assert not store.update(path, fused(torch="2.9.0"))
    plans = Golden.parse(path.read_bytes(), "").plans
    assert plans == {"2.8": str(split()), "2.9": str(fused()), "2.11": str(fused())}


def test_an_unlisted_release_is_compared_with_the_nearest(path):
    assert store.check(path, fused(torch="2.14.0")) == (None, "2.11")
    problem, _ = store.check(path, split(torch="2.14.0"))
    assert "torch 2.14 is not listed there: compared with 2.11" in problem
    assert "split into 2, costing 1.0 kB\n  reduction [n x 8] add, clamp, mean" in problem
    assert "+  pointwise" in problem


def test_an_improvement_differs_too(path):
    problem, _ = store.check(path, fused(torch="2.9.0"))
    assert problem.startswith("improvement: ")
    assert "2 kernels fused into one" in problem


def test_line_ends_and_a_bom_change_nothing(path):
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"  \r\n"))
    assert store.check(path, fused()) == (None, None)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: b"", "does not start with"),
        (lambda text: b"\xff\x00" + text, "not UTF-8"),
        (lambda text: text[:-20], "line 10: cannot read"),
        (lambda text: text[: text.rindex(b"  reduction")], "fewer launches than it counts"),
        (lambda text: text.replace(b"== torch 2.11", b"<<<<<<< HEAD"), "line 8: .*merge markers"),
        (lambda text: text.replace(b"torch 2.11", b"torch 2.9"), "2.9 has two sections"),
        (lambda text: text.replace(b"golden 1", b"golden 99"), "format 99, which is newer"),
    ],
)
@pytest.mark.parametrize("action", [store.check, store.update])
def test_a_damaged_file_is_explained_and_kept(path, damage, message, action):
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(FusecheckError, match=message):
        action(path, split())
    assert path.read_bytes() == damaged


def test_any_test_name_gets_a_safe_file_of_its_own(tmp_path):
    names = [
        "t[a/b]",
        "t[a_b]",
        "t[A_b]",
        "t[../../x]",
        "t[é]",
        "t[è]",
        "t[*?]",
        "t" * 400,
        "t" * 401,
    ]
    test_file = tmp_path / "suites" / "deep" / "test_x.py"
    paths = [layout_of(tmp_path).path(test_file, name, None, "h100") for name in names]
    assert {path.parent for path in paths} == {tmp_path / "golden" / "deep" / "test_x"}
    assert len({path.name.lower() for path in paths}) == len(names)
    assert all(path.name.isascii() and len(path.name) < 200 for path in paths)


def layout_of(root):
    return Layout(root, root / "golden")


def test_names_stay_apart_where_case_is_ignored_and_fit_the_file_system(tmp_path):
    cases = [
        ("test_a.py", "test", None, "h100"),
        ("test_A.py", "test", None, "h100"),
        ("Dir/test_a.py", "test", None, "h100"),
        ("dir/test_a.py", "test", None, "h100"),
        ("test_a.py", "test", "", "h100"),
        ("test_a.py", "test", "x", "h100"),
        ("test_a.py", "test", "X", "h100"),
        ("test_a.py", "test@x", None, "h100"),
        ("test_a.py", "test", "../x\0\ud800", "../h100"),
        ("test_a.py", "T" * 400, "N" * 400, "h100"),
        ("test_a.py", "T" * 400, "N" * 401, "h100"),
        ("test_a.py", "con", None, "h100"),
    ]
    paths = [layout_of(tmp_path).path(tmp_path / file, *rest) for file, *rest in cases]
    assert all(store.update(path, fused()) for path in paths)
    assert len({str(path).lower() for path in paths}) == len(cases)
    assert set(paths) == set((tmp_path / "golden").rglob("*.txt"))
    assert not any(path.name.startswith("con.") for path in paths)


@pytest.mark.parametrize(
    ("file", "test", "name", "released"),
    [
        ("suites/a/test_b.py", "test_c[4]", None, "a/test_b/test_c[4].h100.txt"),
        ("Tests/test_B.py", "test_c", "x", "Tests/test_B/test_c@x.h100.txt"),
        (
            "suites/test_shard_rows.py",
            "test_backed_rows[last-None-fixed]",
            None,
            "test_shard_rows/test_backed_rows[last-None-fixed]~9c1b5829.h100.txt",
        ),
    ],
)
def test_files_are_found_under_their_released_names(tmp_path, file, test, name, released):
    store.update(path := tmp_path / "golden" / released, fused())
    assert layout_of(tmp_path).path(tmp_path / file, test, name, "h100") == path


@pytest.mark.parametrize(
    ("trouble", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space left"), FusecheckError)],
)
def test_an_update_that_stops_leaves_the_file_as_it_was(path, monkeypatch, trouble, raised):
    def stop(descriptor):
        raise trouble

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", stop)
    with pytest.raises(raised):
        store.update(path, split())
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


@pytest.mark.usefixtures("project")
def test_a_killed_update_leaves_the_file_whole_and_the_next_clears_up(path):
    script = (
        "import os, pathlib, sys; from fusecheck.golden import store; "
        "from suites.harness.plans import split; os.fsync = lambda _: os.kill(os.getpid(), 9); "
        "store.update(pathlib.Path(sys.argv[1]), split())"
    )
    before = path.read_bytes()
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == before
    assert store.update(path, split())
    assert list(path.parent.iterdir()) == [path]


def test_a_plan_that_could_not_be_read_back_is_not_written(path):
    before, odd = path.read_bytes(), fused()
    odd.launches[0].ops.append("two\nlines")
    with pytest.raises(FusecheckError, match="cannot hold this plan"):
        store.update(path, odd)
    assert path.read_bytes() == before


def test_this_projects_golden_files_are_whole():
    files = list((Path(__file__).parents[3] / "golden").rglob("*.txt"))
    assert files
    for file in files:
        golden = Golden.parse(file.read_bytes(), str(file))
        assert Golden.parse(str(golden).encode(), "") == golden
