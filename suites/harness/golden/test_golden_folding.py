"""Golden files of many layers: short, and blind to nothing."""

import random
import shutil
from pathlib import Path

import pytest

from fusecheck import FusecheckError
from fusecheck.common.sequences import align
from fusecheck.golden import store
from fusecheck.golden.format import Golden
from suites.harness.conftest import ROOT
from suites.harness.plans import fused, plan, split, stack

FORMAT_1 = Path(__file__).parents[1] / "samples" / "format1.h100.txt"
"""Written by fusecheck 0.1.0. Never record it again."""
FORMAT_2 = FORMAT_1.with_name("format2.h100.txt")
"""`stack()`, folded by labels. Never record it again."""


@pytest.fixture
def path(tmp_path):
    store.update(path := tmp_path / "stack.h100.txt", stack())
    return path


def test_eighty_layers_on_five_releases_stay_short(path):
    plans = [stack(split_in=range(0, 80, n), torch=f"2.{n}.0") for n in (8, 9, 11, 14, 16)]
    for each in plans:
        store.update(path, each)
    lines = path.read_text().splitlines()
    assert lines[0] == "fusecheck golden 5"
    assert len(lines) < 200 < len(plans[0].launches)
    assert [store.check(path, each) for each in plans] == [(None, None)] * 5


def test_layers_that_are_graphs_of_their_own_fold_too(path):
    pieces = split()
    pieces.graphs[:] *= 80
    store.update(path, pieces)
    assert path.read_text().split("\n")[3:5] == [
        "80 times:",
        "| inference graph: 2 launches, 2 kernels, 2 allocations, peak 64 bytes",
    ]
    assert store.check(path, pieces) == (None, None)


@pytest.mark.parametrize("layer", [0, 1, 40, 79])
def test_a_split_in_one_layer_fails_with_its_place_and_reason(path, layer):
    changed = stack(split_in=[layer])
    problem, _ = store.check(path, changed)
    launch = changed.missed[0].launches[0] + 1
    assert f"split into 2, costing 3.0 kB, at launch {launch} of 430" in problem
    assert "because (symbolic_size): n // 4 is odd\n    model.py:3: x.mean()" in problem
    signs = [line[0] for line in problem.splitlines() if line[0] in "+-"]
    assert sorted(signs) == [*"+++--"]  # The graph's heading, and one launch for two.


def test_a_split_in_every_layer_is_told_once(path):
    problem, _ = store.check(path, stack(split_in=range(80)))
    assert problem.count("split into 2") == 1
    assert "regression, 80 times" in problem
    assert "more lines" not in problem


def test_a_split_that_moves_to_another_layer_fails(path):
    store.update(path, stack(split_in=[10]))
    problem, _ = store.check(path, stack(split_in=[16]))
    assert problem.startswith("neutral: ")


@pytest.mark.parametrize("seed", range(20))
def test_any_order_of_launches_is_read_back(seed):
    chance, shuffled = random.Random(seed), stack(6)
    launches = shuffled.graphs[0].launches
    for _ in range(8):
        start = chance.randrange(len(launches))
        launches[start : start + chance.randint(1, 30)] *= chance.randint(0, 5)
    golden = Golden({"2.11": str(shuffled)})
    assert Golden.parse(str(golden).encode(), "") == golden


@pytest.mark.parametrize("seed", range(20))
def test_an_alignment_keeps_as_much_as_any_can(seed):
    chance = random.Random(seed)
    old, new = (chance.choices("abc", k=chance.randrange(30)) for _ in range(2))
    longest = [0] * (len(new) + 1)
    for item in old:
        above, longest = longest, [0]
        for at, other in enumerate(new):
            longest.append(above[at] + 1 if item == other else max(above[at + 1], longest[-1]))
    kept = [(old[was], new[now]) for same, was, now in align(old, new) if same]
    assert all(a == b for a, b in kept)
    assert sum(len(a) for a, _ in kept) == longest[-1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.partition("order")[0], "has no order"),
        (lambda text: text.replace("13x(", "12x("), r"line 6: r1 is counted 40x, but .* 37x"),
        (lambda text: text.replace("13x(", "999999999x("), "more than 1,000,000 launches"),
        (lambda text: text.replace("13x(", "13x(2x("), "lacks a closing bracket"),
        (lambda text: text.replace("order: g1", "order: g7"), "cannot read 'g7' in the order"),
        (lambda text: text.replace("\nr2 ", "\nr1 "), "two lines have the label r1"),
        (lambda text: text.replace("429 launches", "430 launches"), "fewer launches than"),
    ],
)
def test_a_damaged_file_with_labels_is_explained(path, damage, message):
    path.write_text(damage(FORMAT_2.read_text()))
    with pytest.raises(FusecheckError, match=message):
        store.check(path, stack())


def test_a_file_with_labels_passes_and_survives_an_update(path):
    shutil.copy(FORMAT_2, path)
    assert store.check(path, stack()) == (None, None)
    store.update(path, fused(torch="2.14.0"))
    assert "order: " not in path.read_text()
    assert store.check(path, stack()) == (None, None)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("13 times:", "12 times:", "fewer launches than it counts"),
        ("13 times:", "999999999 times:", "to 1,000,000 launches"),
        ("13 times:", "0 times:", "from 1 to"),
        ("13 times:", "13 times:\n  2 times:", "a repeat has no lines"),
        ("as above, ", "as above, 99", "no such lines"),
        ("as above, ", "as in forward graph 7, ", "no such lines"),
    ],
)
def test_a_damaged_folded_file_is_explained(path, old, new, message):
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(FusecheckError, match=message):
        store.check(path, stack())


def test_the_manuals_files_are_written_as_shown():
    blocks = (ROOT / "docs/golden.md").read_text().split("```text\n")[1:]
    plain, folded = (block.partition("```")[0] for block in blocks)
    for text in (plain, folded):
        assert str(Golden.parse(text.encode(), "")) == text


def test_an_unfolded_file_of_format_1_passes_and_survives_an_update(path):
    uneven = plan(*fused().graphs * 2, *split().graphs, torch="2.16.0")
    uneven.ranks[2].graph_breaks.append("print")
    plans = [stack(12, split_in=range(12), torch="2.9.0"), stack(12), uneven]
    shutil.copy(FORMAT_1, path)
    assert [store.check(path, each) for each in plans] == [(None, None)] * 3
    assert "split into 2" in store.check(path, stack(12, split_in=[5]))[0]
    assert not any(store.update(path, each) for each in plans)
    assert path.read_bytes() == FORMAT_1.read_bytes()

    store.update(path, fused(torch="2.14.0"))
    assert " times:" in path.read_text()
    assert [store.check(path, each) for each in plans] == [(None, None)] * 3
