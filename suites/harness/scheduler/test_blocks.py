"""The block kernels' IR refuses what it does not know, and a failure leaves a group to stock."""

import json
import math
import re

import pytest
import sympy
import torch
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

import fusecheck
from fixtures.defects.norm_backwards import rms_norm
from fixtures.defects.quantisers import add_norm_quant
from fixtures.models.layers import randn
from fusecheck import Case, RankError, Runner
from fusecheck.common.patches import Patches
from fusecheck.scheduler.blocks.dtypes import Unsupported
from fusecheck.scheduler.blocks.ir import Load, Lookup, Reduce, Store, Values, symbol
from fusecheck.scheduler.ranges import range_of
from fusecheck.targets.description import BUILT_IN
from scripts.differential import has_block_kernel

pytestmark = pytest.mark.starts_ranks
A, B = symbol("a"), symbol("b")
GROUPS = {"rows": 64, "hidden": 2048, "scales": 128}


def load(values, dtype):
    return values.add(Load(A, (), str(dtype), dtype))


def test_values_have_dtypes_and_shapes():
    values = Values({A: 4, B: 8})
    x = values.add(Load(8 * A + B, (), "x", torch.bfloat16))
    total = values.add(Reduce("sum", x, (B,)))
    assert (x.dtype, x.axes, total.axes) == (torch.float32, {A, B}, {A})
    assert values.apply("gt", x, total).dtype == torch.bool
    assert values.add(Lookup(load(values, torch.int8), 9, None, True, True)).dtype == torch.int32
    assert values.apply("add", x, x) is values.apply("add", x, x)


@pytest.mark.parametrize(
    "build",
    [
        lambda v: v.apply("frobnicate", load(v, torch.float32)),
        lambda v: v.apply("exp", load(v, torch.int32)),
        lambda v: v.apply("add", load(v, torch.int8), load(v, torch.int32)),
        lambda v: v.apply("add", *[load(v, torch.float8_e4m3fn)] * 2),
        lambda v: load(v, torch.complex64),
        lambda v: v.add(Reduce("sum", load(v, torch.int64), (A,))),
        lambda v: v.add(Lookup(load(v, torch.float32), 9, None, True, True)),
        lambda v: v.add(Store(A, (), "y", torch.int8, load(v, torch.int64))),
    ],
)
def test_nothing_is_guessed(build):
    with pytest.raises(Unsupported):
        build(Values({A: 4}))


@pytest.mark.parametrize(
    "index",
    [
        7 * A - 3 * B + 2,
        FloorDiv(A * 1000 + B, 7) * 3,
        ModularIndexing(A * B * 99, 2, 5) - A,
        (A - B) ** 2,
    ],
    ids=str,
)
def test_a_range_bounds_every_step_of_its_index(index):
    reach = range_of(index, {A: sympy.Integer(5), B: sympy.Integer(6)})
    for at in ({A: a, B: b} for a in range(6) for b in range(7)):
        assert abs(index.subs(at)) <= reach.value
        assert all(abs(x.subs(at)) <= max(reach.bounds) for x in sympy.preorder_traversal(index))


def sabotaged(env, stage, inner=add_norm_quant, **params):
    """`inner`, with one stage of the block kernels broken while it compiles."""
    from fusecheck.scheduler.blocks import codegen, program, tiling
    from fusecheck.scheduler.fusion import draft as rules

    def fail(*args, **kwargs):
        raise ValueError("broken on purpose")

    def retyped(stock, built, *args):
        stock(built, *args)
        built.loads[0].dtype = torch.int8

    faults = {
        "trace": (program.BlockProgram, "_evaluate", fail),
        "cost": (tiling.Tiling, "run_of", fail),
        "verify": (program.BlockProgram, "__init__", retyped),
        "codegen": (codegen.Source, "_reduced", fail),
        "triton": (codegen.Source, "_mask", lambda *args: "no_such_mask"),
        "rule": (rules.Draft, "candidates", fail),
    }
    built = inner(env, **params)

    def backend(graph, inputs):
        with (
            Patches() as patches,
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        ):
            patches.wrap(*faults[stage])
            return torch._inductor.compile(graph, inputs)

    return Case(built.fn, built.args, compile={"backend": backend})


@pytest.mark.parametrize(
    ("stage", "cause"),
    [
        ("trace", "broken on purpose"),
        ("cost", "broken on purpose"),
        ("verify", "another dtype than its op gives"),
        ("codegen", "broken on purpose"),
        ("triton", "no_such_mask"),
        ("rule", "broken on purpose"),
    ],
)
def test_a_group_that_fails_stays_stocks(h100, monkeypatch, capsys, stage, cause):
    options = {"params": {"stage": stage, **GROUPS}, "scheduler": "fixed"}
    options["compile_kernels"] = stage == "triton"
    with pytest.raises(RankError, match=cause):
        h100.run(sabotaged, **options)
    monkeypatch.setenv("FUSECHECK_STRICT", "0")
    capsys.readouterr()
    plan = h100.run(sabotaged, **options, interpret=True)
    assert plan.matches_eager
    assert str(plan) == str(h100.run(add_norm_quant, params=GROUPS))
    # The stage is shared, so each fix that reaches it fails, and says so once.
    named = re.findall(r"UserWarning: fusecheck: (.*) failed, so", capsys.readouterr().err)
    assert "nested_reductions" in named and len(named) == len(set(named))


def test_a_column_sum_that_fails_gets_stocks_own_fusion(h100, monkeypatch):
    monkeypatch.setenv("FUSECHECK_STRICT", "0")
    sizes = {"rows": 32768, "columns": 768}
    params = {"stage": "codegen", "inner": rms_norm, **sizes}
    plan = h100.run(sabotaged, params=params, scheduler="fixed")
    assert str(plan) == str(h100.run(rms_norm, params=sizes))


def test_blocks_fit_a_gpu_with_little_shared_memory(tmp_path):
    description = json.loads(BUILT_IN["h100"].read_text()) | {"name": "NVIDIA L40S"}
    description["properties"] |= {"major": 8, "minor": 9, "shared_memory_per_block_optin": 101376}
    (tmp_path / "l40s.json").write_text(json.dumps(description))
    with Runner(str(tmp_path / "l40s.json")) as l40s:
        params = {"hidden": 1024, "scales": (32, 32)}
        plan = l40s.run(add_norm_quant, params=params, scheduler="fixed", compile_kernels=True)
    assert has_block_kernel(plan)


@pytest.mark.parametrize("width", [4096, 16384, 32768])
def test_float64_does_not_spill(h100, width):
    def workload(env):
        def fn(x, gain):
            normed = x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt() * gain
            return normed.softmax(-1)

        return fn, [randn(env, *shape, dtype=torch.float64) for shape in ((512, width), (width,))]

    plan = h100.run(workload, scheduler="fixed", compile_kernels=True)
    assert has_block_kernel(plan) or width > 4096
    assert not any(kernel.spills for kernel in plan.kernels if "_blk_" in kernel.name)


def test_the_profiler_gets_a_name_and_true_bytes(h100):
    plan = h100.run(
        add_norm_quant, params=GROUPS, scheduler="fixed", config={"profile_bandwidth": True}
    )
    (kernel,) = plan.kernels
    assert kernel.name.startswith("triton_blk_fused_")
    gigabytes = float(re.search(r"'kernel_num_gb': ([\d.e-]+)", kernel.code)[1])
    assert math.isclose(gigabytes * 1e9, kernel.bytes, rel_tol=0.01)


def test_the_debug_log_prints_the_ir(h100, capsys):
    def logged(env):
        import logging

        log = logging.getLogger("fusecheck.scheduler")
        log.setLevel(logging.DEBUG)
        log.addHandler(handler := logging.StreamHandler())
        handler.addFilter(lambda record: "dim " not in record.getMessage() or not log.setLevel(0))
        return add_norm_quant(env, **GROUPS)

    h100.run(logged, scheduler="fixed")
    assert re.search(r"%0: float32\[a\d+, .*\] = load .*\|index\| <= \d+", capsys.readouterr().err)


def test_an_edit_of_generated_text_says_when_its_pattern_is_gone(h100):
    def changed(env):
        from fusecheck.scheduler.repairs.codegen import mix_order_results

        built = rms_norm(env, rows=32768, columns=768)

        def backend(graph, inputs):
            eager_backward = torch._functorch.config.patch(force_non_lazy_backward_lowering=True)
            with Patches() as patches, eager_backward:
                patches.replace(mix_order_results, "_FINAL_LINE", re.compile("gone"))
                return fusecheck.Backend("correctness")(graph, inputs)

        return Case(built.fn, built.args, compile={"backend": backend})

    if torch.__version__ < "2.10":
        pytest.skip("needs mix-order reductions")
    with pytest.raises(RankError, match="cannot find the line that finishes a column sum"):
        h100.run(changed)
