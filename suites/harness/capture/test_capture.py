"""What a Plan says about a compilation."""

import re
import time

import pytest
import torch
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F

from fixtures.defects.faulty_ranks import misbehave
from fixtures.defects.seams import async_tensor_parallel, sequence_parallel
from fixtures.models.layers import dynamic, randn
from fusecheck import Case, RankError

pytestmark = pytest.mark.starts_ranks


def applied(fn, *shapes, grad=False):
    return lambda env: (
        fn,
        [randn(env, *shape, dtype=torch.float32, grad=grad) for shape in shapes],
    )


def test_a_reduction_belongs_only_to_the_launch_that_reduces(h100):
    def two_norms(a, b):
        return torch.cat([F.layer_norm(a, (512,)), b.softmax(-1)]).clamp(-1, 1)

    plan = h100.run(applied(two_norms, (64, 512), (32, 512)))
    assert plan.launch("layer_norm").kind == plan.launch("softmax").kind == "reduction"
    assert plan.launch("clamp").kind == "pointwise"
    plan.assert_not_fused("layer_norm", "clamp")
    plan.assert_not_fused("softmax", "clamp")


def test_a_call_belongs_to_no_kernel(h100):
    def workload(env):
        def fn(x, weight):
            return funcol.all_reduce(x, "sum", env.group).relu() @ weight

        return fn, (randn(env, 64, 64), randn(env, 64, 64))

    plan = h100.run(workload, world_size=2)
    assert [(x.kind, x.ops) for x in plan.launches] == [
        ("pointwise", ["copy"]),
        ("collective", ["all_reduce"]),
        ("pointwise", ["relu"]),
        ("extern", ["mm"]),
    ]
    assert plan.launch("all_reduce").group == [0, 1]
    plan.launch("relu").assert_code("CHECK: @triton.jit\nCHECK: tl.store")
    plan.launch("mm").assert_code("CHECK: extern_kernels.mm(")


def test_bytes_count_what_is_read_and_written(h100):
    plan = h100.run(applied(lambda x, row: (x[:16] * row).sin(), (64, 128), (128,)))
    assert [x.bytes for x in plan.launches] == [4 * (16 * 128 + 128 + 16 * 128)]


@pytest.mark.parametrize("partition", [False, True])
def test_peak_memory_follows_frees_and_reuse(h100, partition):
    def chain(x, a, b):
        return ((x @ a).relu() @ b).relu() @ a

    workload = applied(chain, (8, 16), (16, 32), (32, 16))
    (graph,) = h100.run(workload, config={"graph_partition": partition}).graphs
    assert (graph.allocations, graph.peak_bytes) == (2, 4 * 8 * (32 + 16))


def test_a_closure_can_hold_operators(h100):
    sine = torch.ops.aten.sin.default
    plan = h100.run(applied(lambda x: misbehave(sine(x)), (64,)))
    assert [x.ops for x in plan.launches] == [["sin"], ["misbehave"]]


def test_a_backward_is_captured(h100):
    plan = h100.run(applied(lambda x: x.sin(), (64,), grad=True))
    assert [graph.phase for graph in plan.graphs] == ["forward", "backward"]
    plan.assert_fused("cos", "mul", phase="backward")


def test_a_backward_compiled_with_its_forward_counts_once(h100):
    def sleepy(env, seconds):
        x = dynamic(randn(env, 8, 16, grad=True))
        return Case(lambda x: x.sum(0).sin(), [x], passes=[lambda graph: time.sleep(seconds)])

    h100.run(sleepy, params={"seconds": 0})  # Starting the rank would hide the difference.
    start = time.monotonic()
    h100.run(sleepy, params={"seconds": 2})
    assert 4 < h100.compile_seconds < time.monotonic() - start


def test_identical_graphs_and_graph_breaks_show(h100):
    def fn(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.sin()

    plan = h100.run(applied(fn, (64,)))
    plan.assert_kernel_count(2)
    assert str(plan).startswith("graph breaks: 1")
    with pytest.raises(AssertionError, match="graph break: "):
        plan.assert_fused("sin", "sin")


def test_recompiles_show_with_their_reason(h100):
    plan = h100.run(lambda env: Case(lambda x: x.sin(), [randn(env, 8)], calls=[[randn(env, 9)]]))
    assert [graph.recompiled for graph in plan.graphs] == [False, True]
    assert "size mismatch" in plan.ranks[0].recompiles[0]


def test_compiling_nothing_is_an_error(h100):
    with pytest.raises(RankError, match="nothing was compiled"):
        h100.run(applied(torch.compiler.disable(lambda x: x), (8,)))


def test_renamed_variables_leave_the_outline_alone(h100):
    def first(env):
        return (lambda a, b: a[:, None] * b), [dynamic(randn(env, n)) for n in (8, 24)]

    def second(env):
        return (lambda zz, hm: zz[:, None] * hm), [dynamic(randn(env, n)) for n in (8, 24)]

    plans = h100.run(first), h100.run(second)
    assert plans[0].code != plans[1].code
    assert str(plans[0]) == str(plans[1])


def test_launches_inside_control_flow_are_listed(h100):
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    plan = h100.run(applied(fn, (64,)))
    assert {"sum", "sin", "cos"} <= {op for kernel in plan.kernels for op in kernel.ops}


def test_warm_caches_cannot_hide_a_compilation(cpu, monkeypatch):
    def workload(env):
        def fn(x):
            return x.sin() * 3

        x = randn(env, 64)
        with torch._inductor.config.patch(fx_graph_cache=True):
            torch.compile(fn)(x)
        torch._dynamo.reset()
        return Case(fn, [x], compile={"options": {"fx_graph_cache": True}})

    for _ in range(2):
        cpu.run(workload).assert_kernel_count(1)


def bare_code(env, inner, path):
    """Compiles `inner` as the harness would, but with no recorder, and writes down its code."""
    from torch._inductor.graph import GraphLowering

    from fusecheck.common.patches import Patches
    from fusecheck.targets.checks.calls import call
    from fusecheck.targets.described.target import DescribedGpu
    from fusecheck.workload import build

    def note(stock, graph):
        result = stock(graph)
        with open(path, "a") as file:
            file.write(result[0].value + "\n")
        return result

    case, target = build(inner, "inner", env, {}), DescribedGpu.__new__(DescribedGpu)
    target._mode, target._notes = torch._guards.detect_fake_mode(), []
    with (
        torch._subclasses.fake_tensor.unset_fake_temporarily(),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
        target.compiling(),
        Patches() as patches,
    ):
        patches.wrap(GraphLowering, "codegen", note)
        call(torch.compile(case.fn), case.args, real=False)
    return (lambda x: x + 1), [randn(env, 2)]


def encoder(env):
    with env.device:
        layer = torch.nn.TransformerEncoderLayer(64, 4, 128, activation="gelu", batch_first=True)
    return layer, [dynamic(randn(env, 4, 16, 64, dtype=torch.float32))]


@pytest.mark.parametrize("workload", [sequence_parallel, async_tensor_parallel, encoder])
def test_capturing_does_not_change_the_code(h100, tmp_path, workload):
    def comparable(code):
        return re.sub(r"# AOT ID: .*", "", code).strip()

    path = tmp_path / "bare.py"
    h100.run(bare_code, params={"inner": workload, "path": str(path)})
    assert comparable(h100.run(workload).code) == comparable(path.read_text())
