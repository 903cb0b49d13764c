"""A golden file and `diff` notice whatever makes a workload's step slower."""

import pytest

from fusecheck import Plan
from fusecheck.golden import store
from fusecheck.report.diff import diff
from suites.harness.step.edits import TOLD

pytestmark = pytest.mark.starts_ranks


@pytest.mark.parametrize("workload", TOLD, ids=lambda workload: workload.__name__)
def test_a_slower_step_is_a_regression(h100, tmp_path, workload):
    size = 4 if "collective" in workload.__name__ or "rank" in workload.__name__ else 1
    before, after = (
        h100.run(workload, params={"after": x}, world_size=size) for x in (False, True)
    )
    assert [rank.rank for rank in before.ranks] == sorted({0, size - 1})
    store.update(golden := tmp_path / "golden.txt", before)
    assert store.check(golden, before) == (None, None)
    problem, _ = store.check(golden, after)
    assert (problem or "").startswith("regression") and TOLD[workload] in problem, problem or after
    store.update(golden, after)
    after.save(tmp_path / "after.json")
    change = diff(before, Plan.load(tmp_path / "after.json"))
    assert change.regressed and TOLD[workload] in str(change)
    assert "edits.py:" in change.changes[0].source, change
