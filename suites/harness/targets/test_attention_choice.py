"""A described GPU chooses the attention backend that the real one does."""

import json
from pathlib import Path

import pytest

from fixtures.generators.attention_grid import cases, write_choices

pytestmark = pytest.mark.starts_ranks
RECORDED = Path(__file__).parents[1] / "samples" / "attention_h100_torch2.11.json"
"""What `write_choices` gives on an H100."""


@pytest.mark.extended
def test_the_choice_over_a_grid_is_the_h100s(fusion, tmp_path):
    if fusion.release != "2.11" or fusion.target not in ("h100", "cuda"):
        pytest.skip("recorded on an H100 with torch 2.11")
    fusion.run(write_choices, params={"path": str(tmp_path / "choices.json")})
    found = json.loads((tmp_path / "choices.json").read_text())
    for setting, letters in json.loads(RECORDED.read_text()).items():
        choices = zip(cases(), found[setting], letters, strict=True)
        assert not [(setting, *choice) for choice in choices if choice[1] != choice[2]]
