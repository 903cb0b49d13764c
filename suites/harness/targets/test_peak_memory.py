"""The peak memory of the compiled calls, against eager's."""

import pytest
import torch

from fixtures.models.layers import dynamic, randn
from fusecheck import Case
from suites.harness.sabotage import applied

MATRIX = 256 * 256 * 4


def peaks(plan):
    return plan.ranks[0].compiled_peak_bytes, plan.ranks[0].eager_peak_bytes


def chain(x):
    return x.sin().cos().tanh()


def test_a_fused_chain_holds_one_buffer_and_eager_two(fusion):
    plan = fusion.run(applied(chain, (256, 256)), measure_memory=True)
    assert peaks(plan) == (MATRIX, 2 * MATRIX)
    plan.assert_peak_within(0.5)
    with pytest.raises(AssertionError, match=r"the peak is 262,144 bytes, over 0\.4 times"):
        plan.assert_peak_within(0.4)


@pytest.mark.starts_ranks
def test_real_ranks_on_the_cpu_measure_what_is_allocated(cpu):
    workload = applied(lambda x, w: x @ w @ w @ w, (256, 256), (256, 256))
    assert peaks(cpu.run(workload, measure_memory=True)) == (2 * MATRIX, 2 * MATRIX)


@pytest.mark.starts_ranks
def test_a_sum_that_keeps_every_term_alive_fails(h100):
    def fn(x, weights):
        total = (x @ weights[0]).sin()
        for i in range(1, 6):
            total = total + (x @ weights[i]).sin()
        return total

    plan = h100.run(applied(fn, (256, 16), (6, 16, 256)), measure_memory=True)
    assert peaks(plan) == (6 * MATRIX, 3 * MATRIX)
    with pytest.raises(AssertionError, match="over 1 times eager's"):
        plan.assert_peak_within(1.0)


@pytest.mark.starts_ranks
@pytest.mark.parametrize("interpret", [False, True])
def test_the_largest_call_counts_and_the_harnesss_copies_do_not(h100, interpret):
    def workload(env):
        first, second = (dynamic(randn(env, n, 256, dtype=torch.float32)) for n in (8, 256))
        return Case(chain, [first], calls=[[second]])

    plan = h100.run(workload, measure_memory=True, interpret=interpret)
    assert peaks(plan) == (MATRIX, 2 * MATRIX)


@pytest.mark.starts_ranks
def test_a_backward_counts_the_output_its_gradient_and_the_arguments_gradient(h100):
    plan = h100.run(applied(chain, (256, 256), grad=True), measure_memory=True)
    compiled, eager = peaks(plan)
    assert compiled == 3 * MATRIX < eager


@pytest.mark.starts_ranks
def test_an_ordinary_run_measures_nothing(h100):
    with pytest.raises(AssertionError, match="not measured"):
        h100.run(applied(chain, (8, 8))).assert_peak_within(10)
