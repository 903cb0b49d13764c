"""A kernel that is hard to price offers several tilings, and each gives eager's result."""

import dataclasses
import re

import pytest
import torch

from fixtures.corpus.hard_pieces import norm_then_pool, odd_rows
from fixtures.defects.quantisers import add_norm_quant
from fixtures.models.layers import randn
from fusecheck.common.patches import Patches
from suites.extended import sampled
from suites.kernel_code import is_block_kernel

pytestmark = pytest.mark.usefixtures("needs_triton")
SMALL = {
    "column_sums": {"rows": (8200, 5, 300), "width": 257},
    "long_rows": {"rows": (40, 2), "width": 40001, "form": "softmax"},
}


def tilings_of(launch):
    return re.findall(r"triton\.Config\((.*?), num_stages", launch.code)


def with_only_tiling(workload, choice):
    """The interpreter takes a kernel's first tiling, and needs sizes at which no merge pays."""

    def backend(module, inputs, **options):
        from torch._inductor.compile_fx import compile_fx

        from fusecheck.scheduler.blocks import render
        from fusecheck.scheduler.cost import autotuning, merges

        with Patches() as patches:
            patches.replace(autotuning, "_LEAST_MICROSECONDS", 0)
            patches.replace(merges, "_times", lambda kernels, parts: (10.0 * len(parts), 1.0))
            patches.replace(autotuning, "MOST_OTHERS", 99)
            patches.wrap(
                render, "offered", lambda offer, text, x: offer(text, [x[choice % len(x)]])
            )
            return compile_fx(module, inputs)

    return lambda env, **x: dataclasses.replace(workload(env, **x), compile={"backend": backend})


@pytest.mark.parametrize(
    ("name", "choice"),
    sampled([(x, n) for x in SMALL for n in range(6)], ("column_sums", 1), ("long_rows", 1)),
)
def test_each_tiling_gives_eagers_result(run_checked, name, choice):
    # From torch 2.14, stock would split so few long rows, and no block kernel would take them.
    config = {"split_reductions": name != "long_rows"}
    plan = run_checked(with_only_tiling(odd_rows, choice), config, **SMALL[name])
    assert "STEP" in tilings_of(plan.kernels[0])[0]


def test_the_plan_is_the_same_with_and_without_autotuning(fusion):
    tuned, plain = (
        fusion.run(norm_then_pool, scheduler="fixed", config={"triton.autotune_pointwise": x})
        for x in (True, False)
    )
    assert max(len({*tilings_of(x)}) for x in tuned.kernels) > 1
    assert not any(map(tilings_of, plain.kernels))
    assert [(x.kind, x.ops, x.bytes, x.microseconds) for x in tuned.launches] == [
        (x.kind, x.ops, x.bytes, x.microseconds) for x in plain.launches
    ]
    assert tuned.step.peak_bytes == plain.step.peak_bytes


def test_a_kernel_that_streams_vectors_has_one_tiling(fusion):
    (kernel,) = fusion.run(add_norm_quant, params={"scales": 128}, scheduler="fixed").kernels
    assert not tilings_of(kernel)


def row_among_many_parameters(env):
    def fn(x, *parameters):
        for parameter in parameters:
            x = (x * parameter).softmax(-1)
        return x

    return fn, (randn(env, 4096, 8192), *(randn(env, 8192, dtype=torch.float32) for _ in range(4)))


def test_a_row_that_crowds_the_registers_may_get_more_warps(fusion):
    (kernel,) = fusion.run(row_among_many_parameters, scheduler="fixed").kernels
    assert len({*tilings_of(kernel)}) > 1


def norm_of_rows(env, width, activation):
    def fn(x):
        y = getattr(torch.nn.functional, activation)(x)
        y = y - y.mean(-1, keepdim=True)
        y = y * y.square().mean(-1, keepdim=True).rsqrt()
        return y / y.abs().amax(-1, keepdim=True)

    return fn, (randn(env, 2048, width),)


@pytest.mark.parametrize(
    ("width", "activation", "tilings"),
    [(8192, "softplus", 3), (5400, "relu", 3), (8192, "relu", 0)],
)
def test_a_row_with_functions_or_much_padding_may_get_other_warps(
    fusion, width, activation, tilings
):
    params = {"width": width, "activation": activation}
    (kernel,) = fusion.run(norm_of_rows, params=params, scheduler="fixed").kernels
    assert is_block_kernel(kernel) and len({*tilings_of(kernel)}) == tilings
