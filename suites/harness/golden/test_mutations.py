"""The guard fails on every regression of a whole model, and on no harmless edit."""

import functools

import pytest

from fixtures.models import edited_models
from fusecheck import RankError
from fusecheck.golden import store
from fusecheck.report.diff import diff
from suites.harness.golden.mutations import BASES, HARMLESS, REFUSED, REGRESSIONS, Mutation

pytestmark = pytest.mark.starts_ranks
pytest.importorskip("transformers", minversion="5.27")
pytest.importorskip("timm")


@pytest.fixture(scope="module")
def capture(h100):
    def capture(mutation, **more):
        return h100.run(
            edited_models.vit if mutation.model == "vit" else edited_models.llama,
            params={"edits": BASES[mutation.model] + mutation.edits, "options": mutation.options},
            world_size=4 if BASES[mutation.model] else 1,
            scheduler="fixed" if mutation.model == "prefetching" else "stock",
            **more,
        )

    return capture


@pytest.fixture(scope="module")
def original(capture):
    return functools.cache(lambda model: capture(Mutation(model, [])))


@pytest.mark.parametrize("name", REGRESSIONS)
def test_a_regression_is_caught(capture, original, tmp_path, name):
    mutation, golden = REGRESSIONS[name], tmp_path / "golden.txt"
    store.update(golden, before := original(mutation.model))
    problem, _ = store.check(golden, after := capture(mutation))
    assert (problem or "").startswith("regression"), problem or f"passes as\n{after}"
    change = diff(before, after)
    assert change.regressed
    assert mutation.told in f"{change}\n{problem}"
    first = change.changes[0]
    assert first.verdict == "regression" and first.source, change
    if mutation.edits:
        assert any(text in first.source for text in mutation.blamed), change
    # A golden file has no lines to tell the edited one by, but its failure still has a place.
    assert store.propose(golden, after).verdict.source, problem


@pytest.mark.parametrize("name", REFUSED)
def test_ranks_that_do_not_match_are_refused(capture, name):
    with pytest.raises(RankError, match=REFUSED[name].told) as raised:
        capture(REFUSED[name], all_ranks=True)
    assert raised.value.rank in (2, 3)


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_edit_changes_no_golden_file(capture, original, tmp_path, name):
    mutation, golden = HARMLESS[name], tmp_path / "golden.txt"
    store.update(golden, before := original(mutation.model))
    assert store.check(golden, after := capture(mutation))[0] is None
    assert not store.update(golden, after)
    assert not diff(before, after).regressed
