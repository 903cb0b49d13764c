"""Regressions that leave the kernels' count and ops as they were, or even lower them."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as fc
from torch.distributed.device_mesh import init_device_mesh

from fusecheck import Case, Plan, RankError
from fusecheck.golden import store
from fusecheck.plan.outline import outline, sketch
from fusecheck.report.diff import diff

pytestmark = pytest.mark.starts_ranks
PERSISTENT = "triton.persistent_reductions"


def rand(env, *size):
    return torch.randn(*size, device=env.device, dtype=torch.bfloat16)


def seam(x, dtype=torch.float32):
    r = x.to(dtype)
    return (r * torch.rsqrt(r.pow(2).mean(-1, keepdim=True) + 1e-5)).clamp(-448, 448).to(x.dtype)


def break_in_loop(env, after):
    """Dynamo skips the whole frame: every matmul and relu runs in eager."""

    def fn(x, w):
        for _ in range(3):
            x = seam(x)
            if after:
                print("step")
            x = (x @ w).relu()
        return x

    return fn, (rand(env, 2048, 1024), rand(env, 1024, 1024))


def eager_loop_added(env, after):
    """The same skip. The graph stays as it was, and 3 matmuls and all-reduces are new."""

    def fn(x, w):
        for _ in range(3 if after else 0):
            print("step")
            x = (x @ w).relu()
            dist.all_reduce(x, group=env.group)
        return seam(x)

    return fn, (rand(env, 2048, 1024), rand(env, 1024, 1024))


def moved_to_eager(env, after):
    """A kernel's work moves behind a graph break that was there before."""

    @torch.compiler.disable
    def hook(y):
        return seam(y) if after else y

    def fn(x, w):
        y = hook(seam(x) @ w)
        return y if after else seam(y)

    return fn, (rand(env, 2048, 1024), rand(env, 1024, 1024))


def group_widened(env, after):
    tp = init_device_mesh(env.device.type, (2, 2), mesh_dim_names=("dp", "tp"))["tp"].get_group()
    group = env.group if after else tp
    return lambda x: fc.all_reduce(x + 1, "sum", group) * 2, (rand(env, 512, 512),)


def group_swapped(env, after):
    mesh = init_device_mesh(env.device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    group = mesh["dp" if after else "tp"].get_group()
    return lambda x: fc.reduce_scatter_tensor(x + 1, "sum", 0, group) * 2, (rand(env, 512, 512),)


def reduce_op_on_one_rank(env, after):
    op = "max" if after and env.rank == 3 else "sum"
    return lambda x: fc.all_reduce(x + 1, op, env.group) * 2, (rand(env, 512, 512),)


def groups_in_other_order(env, after):
    """Rank 3 waits in the world's all-reduce while rank 2 waits in their pair's: a deadlock."""
    tp = init_device_mesh(env.device.type, (2, 2), mesh_dim_names=("dp", "tp"))["tp"].get_group()
    a, b = (env.group, tp) if after and env.rank == 3 else (tp, env.group)

    def fn(x):
        return fc.all_reduce(fc.all_reduce(x + 1, "sum", a).relu(), "sum", b) * 2

    return fn, (rand(env, 512, 512),)


def last_collective_missing(env, after):
    skips = after and env.rank == 3

    def fn(x):
        y = fc.all_reduce(x + 1, "sum", env.group).relu()
        return y if skips else fc.all_reduce(y, "sum", env.group) * 2

    return fn, (rand(env, 512, 512),)


def overlap_lost(env, after):
    """Before: all_reduce, mm, wait. After: all_reduce, wait, mm."""
    options = {
        "reorder_for_locality": False,
        "reorder_for_compute_comm_overlap": not after,
        "reorder_for_compute_comm_overlap_passes": ["sink_waits", "raise_comms"],
    }

    def fn(x, a, w):
        h = fc.all_reduce(x + 1, "sum", env.group)
        return (a @ w) @ h

    return Case(fn, [rand(env, 4096, 4096) for _ in range(3)], compile={"options": options})


def float64_inside(env, after):
    dtype = torch.float64 if after else torch.float32
    return lambda x: seam(x, dtype), (rand(env, 2048, 1024),)


def strided_input(env, after):
    x = rand(env, 4096, 1024, 16)[..., 0] if after else rand(env, 4096, 1024)
    return lambda x: x.relu() + 1, (x,)


def splits_on_rank_3(env):
    def fn(x):
        return x.sum(0).flip(0) * x.flip(1).sum(0).sum() if env.rank == 3 else x + 1

    return fn, (rand(env, 64, 64),)


def logs_on_rank_0(env):
    @torch.compiler.disable
    def log(x):
        return x.abs().amax() if env.rank == 0 else None

    return lambda x: (log(y := x + 1), y * 2)[1], (rand(env, 64, 64),)


@torch.library.custom_op("fusecheck_tests::clear_", mutates_args=["x"])
def clear_(x: torch.Tensor) -> None:
    x.zero_()


def writes_slices(env):
    def fn(cache, other, y):
        cache[:, :16] = y * 2
        cache[:, 16:32] = y * 3
        clear_(other[:16])

    return fn, (rand(env, 1024, 1024), rand(env, 1024, 1024), rand(env, 1024, 16))


def keeps_scores(env, after):
    def fn(x):
        scores = x @ x.t() if after else x
        return scores.sum(-1)

    return fn, (rand(env, 4096, 64),)


def float32_matmul(env, after):
    torch.backends.cuda.matmul.allow_tf32 = not after
    return lambda x: x @ x, (rand(env, 512, 512).float(),)


def eager_higher_order_op(env):
    @torch.compiler.disable
    def choose(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    return lambda x: choose(x + 1) * 2, (rand(env, 64, 64),)


@pytest.fixture
def both(h100):
    def both(workload, world_size=4, **options):
        options["world_size"] = world_size
        return [h100.run(workload, params={"after": x}, **options) for x in (False, True)]

    return both


@pytest.mark.parametrize(
    ("workload", "told"),
    [
        (eager_loop_added, "3x all_reduce"),
        (break_in_loop, "x = (x @ w).relu()\n    because: Dynamo skipped all of fn"),
        (moved_to_eager, "because: Skip"),
        (group_widened, "among 4 ranks, not 2 ranks"),
        (group_swapped, "2 ranks at stride 2"),
        (overlap_lost, "lost overlap with mm"),
        (float64_inside, "fp64"),
        (float32_matmul, "works in fp32, not tf32"),
        (strided_input, "strided accesses"),
        (keeps_scores, "alive at the peak: 33.6 MB in temporaries, from"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_golden_files_and_diff_notice(both, tmp_path, workload, told):
    before, after = both(workload)
    store.update(tmp_path / "golden.txt", before)
    assert store.check(tmp_path / "golden.txt", before)[0] is None
    problem, _ = store.check(tmp_path / "golden.txt", after)
    assert problem.startswith("regression") and told in problem
    after.save(tmp_path / "after.json")
    change = diff(before, Plan.load(tmp_path / "after.json"))
    assert change.regressed and told in str(change) and "improvement" not in str(change)


@pytest.mark.parametrize(
    ("workload", "told"),
    [
        (reduce_op_on_one_rank, r"rank 3: all_reduce \(max\)"),
        (groups_in_other_order, "would deadlock"),
        (last_collective_missing, "rank 3 starts 1 collectives"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_ranks_that_would_not_agree_are_refused(h100, workload, told):
    h100.run(workload, params={"after": False}, world_size=4, all_ranks=True)
    with pytest.raises(RankError, match=told) as raised:
        h100.run(workload, params={"after": True}, world_size=4, all_ranks=True)
    assert raised.value.rank == 3


def test_a_skipped_frame_is_told(both):
    before, after = both(break_in_loop, 1)
    before.assert_no_eager()
    after.assert_fused("mean", "clamp")
    after.assert_kernel_count(1)
    assert "skipped all of fn" in after.ranks[0].graph_breaks[0]
    with pytest.raises(AssertionError, match="3x mm, 3x relu"):
        after.assert_no_eager()


def test_collectives_in_eager_count(both):
    before, after = both(eager_loop_added)
    before.assert_collectives()
    after.assert_collectives(*["all_reduce"] * 3)


def test_an_overlap_can_be_asserted(both):
    before, after = both(overlap_lost)
    before.assert_overlaps("all_reduce")
    with pytest.raises(AssertionError, match="no matmul runs before the wait"):
        after.assert_overlaps("all_reduce")
    with pytest.raises(AssertionError, match="no graph has the collective"):
        before.assert_overlaps("all_gather")


def test_a_second_pass_is_a_regression(h100):
    one, two = (
        h100.run(float64_inside, params={"after": False}, config={PERSISTENT: persistent})
        for persistent in (True, False)
    )
    assert [plan.kernels[0].passes for plan in (one, two)] == [1, 2]
    assert "regression: this launch makes 2 passes" in str(diff(one, two))


def test_a_write_into_a_slice_moves_the_slices_bytes(h100):
    plan = h100.run(writes_slices, scheduler="fixed")
    assert [launch.bytes for launch in plan.launches] == [4 * 16 * 1024] * 3


@pytest.mark.parametrize("workload", [writes_slices, logs_on_rank_0])
def test_older_files_are_compared_on_what_they_hold(h100, tmp_path, workload):
    plan, golden = h100.run(workload, scheduler="fixed"), tmp_path / "golden.txt"
    older = outline(plan, format=3)
    assert "bf16" not in older and "eager" not in older
    assert ("2,162,688 bytes" in older) == (workload is writes_slices)
    golden.write_text(f"fusecheck golden 1\n\n== torch {plan.release}\n{older}\n")
    assert store.check(golden, plan) == (None, None)
    assert "eager work" in store.not_compared(golden, plan)
    assert "the same plan, now with eager work" in store.propose(golden, plan).verdict.summary
    assert store.update(golden, plan) and not store.not_compared(golden, plan)


def test_a_released_plan_is_compared_on_what_it_holds(h100):
    released = Plan.load(Path(__file__).parents[1] / "samples" / "plan_format1.json")
    change = diff(released, h100.run(strided_input, params={"after": False}))
    assert not change.changes
    assert str(change).count("capturing it again would add eager work") == 1


def test_one_rank_may_do_more_in_eager(h100):
    some, everyone = (h100.run(logs_on_rank_0, world_size=4, all_ranks=x) for x in (False, True))
    assert some.ranks_agree and str(some) == str(everyone)
    assert "[1] amax" in str(some)


def test_a_higher_order_op_in_eager_still_runs(cpu):
    assert "[64 x 64] cond" in str(cpu.run(eager_higher_order_op))


def test_an_inline_plan_holds_on_every_rank(h100):
    first, last = sketch(h100.run(splits_on_rank_3, world_size=4)).split("# rank 3")
    assert "reduction" in last and "reduction" not in first
