"""Each fault fails one run and names its rank, and the next run passes on fresh ranks."""

import os
import signal
import time

import psutil
import pytest
import torch

from fixtures.defects.faulty_ranks import HANGS, MESSAGES, faulty
from fusecheck import RankError, Runner

pytestmark = pytest.mark.starts_ranks

RANKS, LIMIT = 3, 10


@pytest.fixture(scope="module")
def runner(pytestconfig):
    with Runner("cuda" if pytestconfig.getoption("fusion_require_gpu") else "cpu") as runner:
        yield runner


@pytest.mark.parametrize("fault", MESSAGES)
def test_fault(runner, fault, tmp_path):
    if fault == "cuda_error" and runner.target != "cuda":
        pytest.skip("needs --require-gpu")
    if fault == "skips_collective":  # Its graph differs, so compile it outside the time limit.
        runner.run(faulty, params={"fault": fault, "culprit": 0})
    assert runner.run(faulty, world_size=RANKS).matches_eager
    stamp = tmp_path / "stamp"
    params, limit = {"fault": fault, "stamp": str(stamp)}, LIMIT if fault in HANGS else 600
    with pytest.raises(RankError, match=MESSAGES[fault]) as failure:
        runner.run(faulty, params=params, world_size=RANKS, timeout=limit)
    report = str(failure.value)
    assert "rank at fault: 1" in report.splitlines()
    assert len(report) < 20_000
    if fault == "wrong_order":
        assert not stamp.exists(), "the graph was run"
        return
    assert not psutil.pid_exists(pid := int(stamp.read_text())) or _is_zombie(pid)
    assert "last words" in report or fault == "skips_collective"
    assert "faulty_ranks.py" in report or fault in (
        "sigkill",
        "exit",
        "prints_100_mb",
        "skips_collective",
    )


def _is_zombie(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_ranks_are_reused_and_one_that_died_while_idle_is_replaced(runner, tmp_path):
    def pid_of_rank():
        runner.run(faulty, params={"fault": "none", "culprit": 0, "stamp": str(tmp_path / "pid")})
        return int((tmp_path / "pid").read_text())

    first = pid_of_rank()
    assert pid_of_rank() == first
    os.kill(first, signal.SIGKILL)
    time.sleep(1)
    assert pid_of_rank() != first


def test_wrong_order_is_found_without_running_anything(h100):
    with pytest.raises(RankError, match="different orders\nrank at fault: 0"):
        h100.run(faulty, params={"fault": "wrong_order", "culprit": 0}, world_size=4)


def _settings():
    return repr(
        (
            torch.get_default_dtype(),
            torch.get_default_device(),
            torch.is_grad_enabled(),
            torch.get_float32_matmul_precision(),
            torch.are_deterministic_algorithms_enabled(),
            torch._inductor.config.max_fusion_size,
            torch._inductor.config.reorder_for_compute_comm_overlap_passes,
            torch._dynamo.config.capture_scalar_outputs,
            os.environ.get("LEFT_OVER"),
            os.getcwd(),
            torch.rand(2).tolist(),
        )
    )


def test_no_run_sees_anothers_leftovers(runner, tmp_path):
    def observe(env):
        with open(tmp_path / "seen", "a") as file:
            print(_settings(), file=file)
        return faulty(env)

    def litter(env):
        case = faulty(env)
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("cpu")
        torch.set_grad_enabled(False)
        torch.set_float32_matmul_precision("medium")
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch._inductor.config.max_fusion_size = 1
        torch._inductor.config.reorder_for_compute_comm_overlap_passes.append("raise_comms")
        torch._dynamo.config.capture_scalar_outputs = True
        os.environ["LEFT_OVER"] = "1"
        os.chdir(tmp_path)
        torch.manual_seed(99)
        return case

    for workload in (observe, litter, observe):
        assert len(runner.run(workload).graphs) == 1
    before, after = (tmp_path / "seen").read_text().splitlines()
    assert before == after


def test_a_modules_settings_hold_for_its_own_workloads_only(h100, tmp_path):
    workload = (
        "def two_outputs(env):\n"
        "    return (lambda x: (x.sin(), x.cos())), [torch.ones(64, device=env.device)]\n"
    )
    (tmp_path / "plain.py").write_text("import torch\n" + workload)
    (tmp_path / "tuned.py").write_text(
        "import torch\ntorch._inductor.config.max_fusion_size = 1\n" + workload
    )
    runs = [h100.run(f"{tmp_path}/{name}.py:two_outputs") for name in ("tuned", "plain", "tuned")]
    assert [plan.kernel_count for plan in runs] == [2, 1, 2]
