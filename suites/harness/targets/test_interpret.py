"""Generated GPU code, run in Triton's interpreter and compared with eager."""

import re

import pytest
import torch
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F

from fixtures.defects.overwrites import scatter_then_update
from fixtures.generators.mutating_op import blend_
from fixtures.models.layers import BF16, FP8, add_norm, dynamic, randn, scalar, to_fp8
from fusecheck import Case, RankError, Runner, UsageError
from fusecheck.runner import Mismatch
from suites.harness.sabotage import applied, sabotaged

pytestmark = pytest.mark.starts_ranks


def interpreted(h100, workload, **options):
    plan = h100.run(workload, interpret=True, **options)
    assert plan.matches_eager is True, plan.notes
    return plan


@pytest.mark.parametrize(
    ("fn", "shape", "sign"),
    [
        (lambda x: (x.erf() + x.atan()).sinh() + x.sqrt().isnan(), (33, 7), "libdevice."),
        (lambda x: (x.amax(1), x.argmin(1), (x > 2).any(1)), (9, 50), "persistent_reduction"),
        (lambda x: x.softmax(1), (3, 5000), "for r0_offset in"),
        (lambda x: F.layer_norm(x, (5000,)), (3, 5000), "welford"),
        (lambda x: (x.cumsum(1), x.sort(1)[0]), (5, 60), "associative_scan"),
        (lambda x: x + x.t(), (96, 96), "YBLOCK"),
    ],
    ids=["libdevice", "persistent", "looped", "welford", "scan", "tiled"],
)
def test_each_kind_of_kernel_matches_eager(h100, fn, shape, sign):
    assert sign in interpreted(h100, applied(fn, shape)).code


def test_a_split_reduction(h100):
    plan = interpreted(h100, applied(lambda x: x.square().sum(), (300, 1000)))
    assert [x.kind for x in plan.launches] == ["reduction", "reduction"]


def scale_and_blend(a, b, c):
    torch._foreach_mul_([a, b, c], 0.5)
    blend_(a, b)
    return a @ c


def test_a_foreach_kernel_and_a_custom_op_mutate_arguments(h100):
    plan = interpreted(h100, applied(scale_and_blend, (8, 16), (8, 16), (16, 4)))
    assert {"combo", "extern"} <= {x.kind for x in plan.launches}


def test_narrow_floats_round_to_nearest_even(h100):
    def workload(env):
        fn = lambda x: (x.to(BF16), x.to(FP8), x.to(torch.float8_e5m2))  # noqa: E731
        ties = torch.arange(-4096, 4096, device=env.device) / 512
        return Case(fn, [ties], tolerance=0.0)

    interpreted(h100, workload)


def test_the_code_that_runs_is_that_of_an_ordinary_run(h100):
    def workload(env):
        def fn(x, gain, scale):
            shard = x[: x.shape[0] // 4]
            return to_fp8(add_norm(shard, shard, gain)[0], scale)

        def arguments(rows):
            return dynamic(randn(env, rows, 256)), randn(env, 256), scalar(env, 0.02)

        return Case(fn, arguments(66), calls=[arguments(131)])

    def kernels(plan):
        return re.findall(r"@triton\.jit\n.*\n(?:    .*\n)+", plan.code)

    ordinary, checked = h100.run(workload), interpreted(h100, workload)
    assert ordinary.matches_eager is None
    assert str(ordinary) == str(checked)
    assert kernels(checked) == kernels(ordinary)
    assert len(kernels(checked)) == checked.kernel_count


def test_a_mix_order_backward(h100, fusion):
    if fusion.release in ("2.8", "2.9"):
        pytest.skip("this release has no mix-order reduction")
    norm = applied(lambda x, w: F.rms_norm(x, (640,)) * w, (8192, 640), (640,), grad=True)
    assert "mix_order" in [x.kind for x in interpreted(h100, norm).launches]


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_fused_attention_agrees_with_its_definition(h100, dtype):
    def workload(env):
        def fn(query, key, value):
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)

        def definition(*args):
            query, key, value = (x.float() for x in args)
            later = torch.full((16, 16), -torch.inf, device=env.device).triu(1)
            return ((query @ key.mT / 32**0.5 + later).softmax(-1) @ value).to(dtype)

        args = [randn(env, 1, 2, 16, 32, dtype=dtype, grad=True) for _ in range(3)]
        return Case(fn, args, reference=definition)

    assert "attention_backward" in interpreted(h100, workload).code


def test_code_between_two_graphs_sees_the_data(h100):
    def fn(x):
        y = x.sin()
        return y * 2 if y.abs().sum().item() > 0 else y

    plan = interpreted(h100, applied(fn, (3, 4), grad=True))
    assert [graph.phase for graph in plan.graphs] == ["forward"] * 2 + ["backward"] * 2


def test_a_wrong_gradient_is_caught(h100):
    workload = sabotaged(applied(torch.sin, (8, 8), grad=True), r"\.cos\(", ".sin(")
    with pytest.raises(Mismatch, match=r"the gradient of args\[0\] has relative error") as caught:
        h100.run(workload, interpret=True)
    assert caught.value.plan.matches_eager is False


def test_unwritten_memory_shows_as_nan(h100):
    workload = sabotaged(applied(torch.sin, (5, 7)), "xindex < xnumel", "xindex < xnumel - 1")
    with pytest.raises(Mismatch, match=r"output has a NaN .* at \[4, 6\]"):
        h100.run(workload, interpret=True)


def test_a_stray_pointer_names_its_kernel_and_line(h100):
    workload = sabotaged(applied(torch.sin, (5, 7)), r"out_ptr0 \+ \(", "out_ptr0 + (1 + ")
    with pytest.raises(RankError, match=r"triton_poi\w+ failed.* writes outside.*\n  tl.store"):
        h100.run(workload, interpret=True)


@torch.library.custom_op("test_interpret::hidden_all_reduce", mutates_args=("x",))
def hidden_all_reduce(x: torch.Tensor) -> None:
    torch.distributed.all_reduce(x)


def all_reduced(env, hidden):
    def fn(x):
        x = x.sin()
        if hidden:
            hidden_all_reduce(x)
        return x.cos() if hidden else funcol.all_reduce(x, "sum", env.group)

    return fn, [randn(env, 8, 8)]


@pytest.mark.parametrize("hidden", [False, True], ids=["plain", "in a custom op"])
def test_a_collective_gives_a_note_and_no_verdict(h100, hidden):
    plan = h100.run(all_reduced, params={"hidden": hidden}, world_size=2, interpret=True)
    assert plan.matches_eager is None
    assert plan.notes == [
        "not compared with eager: it cannot be interpreted: a collective needs real ranks"
    ]


def test_ranks_without_collectives_are_compared(h100):
    interpreted(h100, applied(torch.sin, (8, 8)), world_size=4)


def test_random_numbers_are_not_compared(h100):
    plan = h100.run(applied(lambda x: F.dropout(x.sin()), (8, 8)), interpret=True)
    assert plan.notes == ["not compared with eager: the workload draws random numbers"]


def test_interpret_needs_the_described_gpu():
    with Runner("cpu") as runner, pytest.raises(UsageError, match="interpret needs the h100"):
        runner.run(applied(torch.sin, (8,)), interpret=True)


@pytest.mark.skipif(torch.__version__ >= "2.15", reason="stock no longer has this race")
@pytest.mark.parametrize(("rows", "dim"), [(4, 1), (8, 4), (512, 1024)])
def test_a_race_is_seen_at_any_size(h100, rows, dim):
    with pytest.raises(RankError, match="has a race: it reads elements of"):
        h100.run(scatter_then_update, params={"rows": rows, "dim": dim}, interpret=True)
