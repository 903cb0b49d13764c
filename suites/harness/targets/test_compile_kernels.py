"""Generated kernels, compiled by Triton for an H100 that is not there."""

import pytest
import torch

from fusecheck import Plan, RankError, Runner, UsageError
from suites.harness.sabotage import applied, sabotaged

pytestmark = pytest.mark.starts_ranks


def test_every_kernel_gets_its_registers_and_spills(h100):
    workload = applied(lambda x, w: (x @ w).softmax(1), (16, 64), (64, 64), grad=True)
    assert {x.registers for x in h100.run(workload).launches} == {None}
    plan = Plan.from_json(h100.run(workload, compile_kernels=True).to_json())
    assert [graph.phase for graph in plan.graphs if graph.kernels] == ["forward", "backward"]
    assert all(8 <= x.registers <= 255 and x.spills == 0 for x in plan.kernels)
    assert {x.registers for x in plan.launches if not x.is_kernel} == {None}


def test_a_row_too_long_for_the_registers_spills(h100):
    norm = applied(lambda x: x / x.sum(1, keepdim=True), (2, 1000))
    too_long = sabotaged(norm, r"(R0_BLOCK: tl.constexpr|r0_numel) = 10\d\d", r"\1 = 65536")
    assert h100.run(too_long, compile_kernels=True).kernels[0].spills > 0


def test_tritons_error_names_the_kernel(h100):
    workload = sabotaged(applied(torch.sin, (5, 7)), r"arange\(0, XBLOCK\)", "arange(0, 35)")
    assert h100.run(workload).kernel_count == 1
    with pytest.raises(RankError, match=r"(?s)cannot compile triton_poi\w+, in the .*power of 2"):
        h100.run(workload, compile_kernels=True)


def test_the_interpreter_leaves_triton_able_to_compile(h100, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    workload = applied(lambda x: x.tanh().amax(1), (5, 70))
    plan = h100.run(workload, interpret=True, compile_kernels=True)
    assert plan.matches_eager and plan.kernels[0].registers
    assert list(tmp_path.rglob("*.cubin"))


def test_the_cpu_has_no_kernels_to_compile():
    with Runner("cpu") as runner, pytest.raises(UsageError, match="cpu has no Triton kernels"):
        runner.run(applied(torch.sin, (8,)), compile_kernels=True)
