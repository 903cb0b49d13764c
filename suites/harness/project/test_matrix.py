"""The table of defects, and the tests that CI takes from it."""

import re
import shutil

import pytest

from fusecheck.scheduler.registry import FIXES
from scripts import defect_table, fixes_page, witnesses
from scripts.defects import DEFECTS
from scripts.matrix import CHECKOUT, PACKAGES, RELEASES
from suites.releases import releases


def test_the_manuals_table_is_what_the_golden_files_say():
    page = defect_table.PAGE.read_text()
    assert page == defect_table.with_current_table(page), "run: nox -s defects -- --write"


def test_the_page_on_fixes_is_what_their_docstrings_say():
    assert fixes_page.PAGE.read_text() == fixes_page.page(), "run: nox -s defects -- --write"


def test_the_table_follows_the_golden_files(tmp_path, monkeypatch):
    shutil.copytree(witnesses.ROOT / "golden", tmp_path / "golden")
    monkeypatch.setattr(witnesses, "ROOT", tmp_path)
    monkeypatch.setattr(witnesses, "OUTCOMES", tmp_path / "golden/outcomes.json")
    before = defect_table.table().splitlines()
    seam = f"{tmp_path}/golden/test_sequence_parallel/test_sequence_parallel[{{}}-4].h100.txt"
    shutil.copy(seam.format("stock"), seam.format("fixed"))
    fault = next(defect for defect in DEFECTS if defect.fix == "combo_devices")
    fault.record("2.16", "fixed", witnesses.CRASHES)

    split, crash = (row for row in defect_table.table().splitlines() if row not in before)
    assert (
        "seam splits | `symbolic_rows` | **yes** / **yes** | **yes** / **yes** | no / no" in split
    )
    assert crash.endswith("| no / no | no / **yes** |")


@pytest.mark.parametrize("defect", DEFECTS, ids=lambda defect: defect.fix)
def test_a_witness_shows_its_defect_and_the_fix(defect):
    assert defect.fix in {fix.name for fix in FIXES}
    assert any(defect.is_present(release, "stock") for release in RELEASES)
    assert not any(defect.is_present(release, "fixed") for release in RELEASES)


def test_ci_takes_the_suite_of_a_defect_that_the_default_release_lacks():
    assert "suites/test_buffer_reuse.py" in defect_table.tests_for("2.8")
    newest = defect_table.tests_for("2.16")
    assert "suites/test_shard_rows.py::test_unbacked_rows[stock]" in newest
    assert not any("buffer_reuse" in test or "combo" in test for test in newest)


def test_a_range_of_releases_includes_its_ends():
    assert releases("2.9", "2.11") == ["2.9", "2.10", "2.11"]
    assert releases(last="2.9") == ["2.8", "2.9"]
    assert releases("2.15")[:2] == ["2.15", "2.16"]
    with pytest.raises(ValueError, match=r"from 2\.12 to 2\.9"):
        releases("2.12", "2.9")


def test_the_workflows_name_every_environment():
    weekly, ci = (
        (CHECKOUT / ".github/workflows" / x).read_text().replace('"', "")
        for x in ("weekly.yml", "ci.yml")
    )
    assert set(re.findall(r"\{ name: ([\w.-]+),", weekly)) == {*RELEASES, *PACKAGES}
    assert f"name: [{', '.join(RELEASES)}," in ci
