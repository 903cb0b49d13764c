from pathlib import Path

import pytest

from fusecheck import FusecheckError
from fusecheck.golden import store
from fusecheck.golden.format import Golden

from .plans import fused, split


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
        (lambda text: text.replace(b"golden 1", b"golden 3"), "format 3, which is newer"),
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
    paths = [store.golden_path(tmp_path, test_file, name, None, "h100") for name in names]
    assert {path.parent for path in paths} == {tmp_path / "golden" / "deep" / "test_x"}
    assert len({path.name.lower() for path in paths}) == len(names)
    assert all(path.name.isascii() and len(path.name) < 200 for path in paths)


def test_this_projects_golden_files_are_whole():
    files = list((Path(__file__).parents[2] / "golden").rglob("*.txt"))
    assert files
    for file in files:
        golden = Golden.parse(file.read_bytes(), str(file))
        assert Golden.parse(str(golden).encode(), "") == golden
