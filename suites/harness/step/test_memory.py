"""The caching allocator's model, and a workload's peak."""

import random
from itertools import pairwise

import pytest
import torch

from fusecheck import Case, FusecheckError, UsageError
from fusecheck.capture.memory.allocator import Allocator
from fusecheck.golden import store
from fusecheck.report.diff import diff
from fusecheck.report.terminal import explanation
from suites.harness.plans import fused

MIB, GIB = 1 << 20, 1 << 30


@pytest.mark.parametrize(
    ("size", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB + 1, 10 * MIB + 512, 12 * MIB),
        (11 * MIB + 1, 12 * MIB, 12 * MIB),
    ],
)
def test_blocks_and_segments_are_rounded(size, allocated, reserved):
    (allocator := Allocator(GIB)).allocate(size, 0)
    assert (allocator.allocated, allocator.reserved) == (allocated, reserved)


def test_a_free_block_serves_only_its_own_stream_until_memory_runs_out():
    allocator = Allocator(250 * MIB)
    for stream, reserved in [(0, 100), (0, 100), (1, 200), (2, 100)]:
        allocator.free(allocator.allocate(100 * MIB, stream))
        assert allocator.reserved == reserved * MIB
    allocator.allocate(300 * MIB, 0)
    assert allocator.is_overdrawn


@pytest.mark.parametrize("expands", [False, True])
def test_blocks_never_overlap_and_all_is_given_back(monkeypatch, expands):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"expandable_segments:{expands}")
    allocator, chance, live = Allocator(2 * GIB), random.Random(0), []
    for turn in range(2000):
        if live and chance.random() < 0.48:
            allocator.free(live.pop(chance.randrange(len(live))))
        else:
            live.append(allocator.allocate(int(2 ** chance.uniform(0, 27)), chance.randrange(2)))
        if turn % 100 == 0:
            allocator.empty_cache()
        live.sort(key=lambda block: block.address)
        assert all(a.address + a.size <= b.address for a, b in pairwise(live))
        assert sum(block.size for block in live) == allocator.allocated <= allocator.reserved
    for block in live:
        allocator.free(block)
    allocator.empty_cache()
    assert allocator.reserved == 0


def layers(env, keeps=False, compiled=True):
    """Each of 48 graphs makes 2 GiB, which no one graph's peak shows."""
    kept = []

    @torch.compiler.disable
    def keep(y):
        kept[:] = [*kept, y] if keeps else []

    def fn(x):
        for _ in range(48):
            keep(x := layer(x))
        return x

    def layer(x):
        return x.sin()

    x = torch.empty(GIB, device=env.device, dtype=torch.bfloat16)
    return Case(fn, (x,), compile={"disable": not compiled})


def saves_for_backward(env):
    def fn(x, *weights):
        for weight in weights:
            x = (x @ weight).tanh()
        return x.sum()

    def tensor(rows):
        return torch.empty(rows, 1024, device=env.device, requires_grad=rows == 1024)

    torch._dynamo.mark_dynamic(first := tensor(4096), 0)
    weights = [tensor(1024) for _ in range(8)]
    return Case(fn, (tensor(1 << 16), *weights), warm_up=[(first, *weights)])


@pytest.mark.starts_ranks
def test_a_step_that_does_not_fit_says_so_first(h100, tmp_path):
    before, after = (h100.run(layers, params={"keeps": keeps}) for keeps in (False, True))
    before.assert_fits()
    assert (before.step.peak_bytes, after.step.peak_bytes) == (6 * GIB, 98 * GIB)
    assert before.graphs[0].peak_bytes == after.graphs[0].peak_bytes and not after.step.fits
    with pytest.raises(AssertionError, match=r"(?s)does not fit.*return x.sin\(\)"):
        after.assert_fits()
    assert explanation(after).startswith("the step does not fit")
    assert diff(before, after).regressed and str(diff(before, after)).startswith("the step does")
    store.update(tmp_path / "golden.txt", before)
    told = store.check(tmp_path / "golden.txt", after)[0].splitlines()
    assert told[1].startswith("regression: the step does not fit")
    assert "48 times:" in (tmp_path / "golden.txt").read_text()


@pytest.mark.starts_ranks
def test_a_graphs_memory_follows_the_sizes_of_its_call(h100):
    memory = h100.run(saves_for_backward).ranks[0].step.memory
    activation = 4 * 1024 << 16
    assert memory.by_kind["saved activations"] == 8 * activation
    assert 9 * activation < memory.tensor_bytes < 11 * activation


@pytest.mark.starts_ranks
def test_a_workload_that_compiles_nothing_must_be_asked_for(h100):
    with pytest.raises(FusecheckError, match="nothing was compiled"):
        h100.run(layers, params={"compiled": False})
    eager = h100.run(layers, params={"compiled": False}, allow_eager=True)
    assert [launch.ops for launch in eager.ranks[0].launched()] == [["sin"]] * 48
    assert diff(h100.run(layers), eager).regressed


def test_a_plan_that_does_not_tell_its_memory_is_not_said_to_fit():
    assert fused().step.fits is None
    with pytest.raises(UsageError, match="does not tell"):
        fused().assert_fits()


def selects_rows(env):
    @torch.compiler.disable
    def routed(x, w):
        return x[x[:, 0] > 0] @ w

    x, w = (torch.empty(rows, 1024, device=env.device) for rows in (1 << 16, 1024))
    return lambda x, w: routed(x.sin(), w), (x, w)


@pytest.mark.starts_ranks
def test_a_size_that_depends_on_data_holds_memory(h100):
    plan = h100.run(selects_rows)
    assert [*plan.ranks[0].launched()][-1].size == "8192 x 1024"
    assert plan.ranks[0].step.memory.tensor_bytes >= 4096 * (2 * (1 << 16) + 2 * 8192)
