"""Shapes of block kernels that decide whether a small merge is faster than stock's kernels."""

import re

import pytest
import torch

from fixtures.defects.quantisers import silu_mul_quant
from fixtures.models.layers import dynamic, randn
from suites.kernel_code import is_block_kernel, programs_of

pytestmark = pytest.mark.usefixtures("needs_triton")


def masked_gradient(env, dtype="float32", mask="bool", rows=2000, is_dynamic=False):
    """The backward of a ReLU and a centring, with the gradient of the bias before them."""

    def fn(gradient, is_off):
        kept = torch.where(is_off != 0, 0, gradient - gradient.mean(1, keepdim=True))
        return kept, kept.sum(0)

    gradient = randn(env, rows, 512, dtype=getattr(torch, dtype))
    tensors = gradient, (gradient > 0).to(getattr(torch, mask))
    return fn, tuple(map(dynamic, tensors)) if is_dynamic else tensors


def vectors_of(kernel):
    return {int(x) for x in re.findall(r"tl\.max_contiguous\(.*, (\d+)\)\[", kernel.code)}


@pytest.mark.parametrize(
    ("dtype", "mask", "vectors"),
    [
        ("float32", "bool", {4}),
        ("bfloat16", "bool", {8}),
        ("bfloat16", "bfloat16", set()),
        ("bfloat16", "int64", set()),
    ],
)
def test_a_thread_takes_one_vector_of_the_widest_operand(fusion, dtype, mask, vectors):
    params = {"dtype": dtype, "mask": mask, "rows": 16384}
    kernel = fusion.run(masked_gradient, params=params, scheduler="fixed").kernels[0]
    assert is_block_kernel(kernel) and vectors_of(kernel) == vectors


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
def test_operands_of_two_widths_give_eagers_result(run_checked, is_dynamic):
    plan = run_checked(masked_gradient, rows=4099, is_dynamic=is_dynamic)
    assert vectors_of(plan.kernels[0]) == {4}


def test_a_narrow_store_keeps_its_whole_vectors(fusion):
    (kernel,) = fusion.run(silu_mul_quant, params={"scales": 128}, scheduler="fixed").kernels
    assert is_block_kernel(kernel) and not vectors_of(kernel)


def masked_images(env):
    def fn(gradient, is_off):
        kept = torch.where(is_off, 0, gradient)
        return kept, kept.sum((0, 2, 3))

    gradient = randn(env, 64, 64, 56, 56, dtype=torch.float32)
    return fn, (gradient, gradient > 0)


def test_a_divided_dimension_gets_no_hint_since_it_would_lose_its_vectors(fusion):
    kernel = fusion.run(masked_images, scheduler="fixed").kernels[0]
    assert is_block_kernel(kernel) and "// (3136)" in kernel.code and not vectors_of(kernel)


def heavy_column_sums(env, rows):
    def fn(x):
        y = x.tanh()
        return y, y.sum(0), (y * x).sum(0)

    return fn, (randn(env, rows, 512),)


@pytest.mark.parametrize("rows", [4096, 4060, 2048])
def test_a_crowd_of_programs_with_one_step_is_halved(run_checked, rows):
    """A step has 32 rows and 64 columns, so 4096 rows would make 1024 programs, and 2048 half."""
    plan = run_checked(heavy_column_sums, rows=rows)
    assert programs_of(plan.graphs[0], plan.kernels[0]) == 512


@pytest.mark.parametrize(("rows", "is_pipelined"), [(2048, False), (4096, True)])
def test_only_a_loop_of_several_steps_is_pipelined(fusion, rows, is_pipelined):
    kernel = fusion.run(heavy_column_sums, params={"rows": rows}, scheduler="fixed").kernels[0]
    assert is_block_kernel(kernel) and ("num_stages=3" in kernel.code) == is_pipelined
