"""`torchrun -m pytest`: the same test files, in the ranks that torchrun started."""

import socket
import subprocess
import sys
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.starts_ranks

# Records each rank's exit status, which torchrun would not show.
CONFTEST = """
import os, pathlib, pytest

@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    if os.environ["RANK"] == os.environ.get("EXITFIRST_ON"):
        config.option.maxfail = 1
    status = yield
    pathlib.Path(f"status{os.environ['RANK']}").write_text(str(int(status)))
    return 0
"""
PRELUDE = """
import os, psutil, pytest
from fixtures.defects.faulty_ranks import faulty
RANK = int(os.environ["RANK"])
"""


@pytest.fixture
def target(pytestconfig):
    return "cuda" if pytestconfig.getoption("fusion_require_gpu") else "cpu"


@pytest.fixture
def torchrun(project, monkeypatch, target):
    """The command line of the docs."""
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")
    project.makeconftest(CONFTEST)

    def run(ranks, tests, *options):
        project.makepyfile(test_ranks=PRELUDE + tests)
        result = project.run(
            *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
            *("--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-conf=store_type=file"),
            *(f"--rdzv-endpoint={project.path}/rendezvous", "--rdzv-id=tests"),
            *("-m", "pytest", f"--fusion-target={target}", "-rfs", *options),
            timeout=600,
        )
        result.statuses = [int(file.read_text()) for file in sorted(project.path.glob("status*"))]
        return result

    return run


VERDICTS = """
def test_all_ranks(fusion):
    def here(env, pid=os.getpid()):
        assert (os.getpid(), env.rank) == (pid, RANK)
        return faulty(env)
    plan = fusion.run(here, world_size=3)
    assert plan.matches_eager and len(plan.ranks) == 3
    fusion.assert_golden(plan)
    fusion.assert_inline(plan.world_size, "")

def test_loopback():
    me = psutil.Process()
    links = me.net_connections("inet") + me.parent().net_connections("inet")
    assert {link.laddr.ip for link in links if link.status == "LISTEN"} == {"127.0.0.1"}

def test_fewer_ranks(fusion):
    assert len(fusion.run(faulty, world_size=2).ranks) == 2

def test_more_ranks(fusion):
    fusion.run(faulty, world_size=8)

def test_skip_in_body(fusion):
    if RANK == 2:
        pytest.skip("not on this one")
    fusion.run(faulty, world_size=3)

@pytest.mark.skipif(RANK == 1, reason="marked")
def test_skip_by_marker(fusion):
    fusion.run(faulty, world_size=3)

def test_fails_on_one(fusion):
    assert RANK != 1, "only here"
    fusion.run(faulty, world_size=3)

def test_returns_early(fusion):
    if RANK != 2:
        fusion.run(faulty, world_size=3)

@pytest.mark.parametrize("size", [1, 3] if RANK else [3, 1])
def test_collected_in_another_order(fusion, size):
    assert fusion.run(faulty, world_size=size).matches_eager

@pytest.mark.fusion_timeout(20)
@pytest.mark.parametrize("fault", ["exception", "hang", "wrong_order", None])
def test_fault(fusion, fault):
    assert fusion.run(faulty, params={"fault": fault}, world_size=3).matches_eager
"""


def test_ranks_reach_one_verdict(torchrun, project):
    result = torchrun(3, VERDICTS, "--junitxml=report.xml", "--update-golden")
    result.assert_outcomes(passed=6, failed=5, skipped=3)
    assert result.statuses == [1, 1, 1]
    assert result.stdout.str().count("test session starts") == 1
    result.stdout.fnmatch_lines(
        ["*only here*", "*rank 2 ended the test without*", "*rank at fault: 2"]
    )
    result.stdout.fnmatch_lines(
        ["*weights are missing", "*rank 1 did not arrive*", "*different orders"]
    )
    result.stdout.fnmatch_lines(["*Captured stdout call*", "last words"])
    result.stdout.fnmatch_lines(["updated 1 golden file", "updated 1 inline expectation"])
    result.stdout.fnmatch_lines(["*needs 8 ranks, and torchrun started 3", "*not on this one"])
    suite = ElementTree.parse(project.path / "report.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("14", "5", "3")


def test_exitfirst_on_one_rank_stops_all(torchrun, monkeypatch):
    monkeypatch.setenv("EXITFIRST_ON", "1")
    result = torchrun(2, "def test_a(): assert RANK\ndef test_b(): assert RANK < 2")
    result.assert_outcomes(failed=1)
    assert result.statuses == [1, 1]


def test_ranks_that_collect_different_tests_stop(torchrun):
    result = torchrun(
        2, "@pytest.mark.parametrize('n', range(RANK + 1))\ndef test(n): assert n < 2"
    )
    result.stdout.fnmatch_lines(
        ["*collected different tests: only rank 1 has test_ranks.py::test[[]1]*"]
    )
    assert result.statuses == [2, 2]


@pytest.mark.extended
def test_a_rank_that_cannot_be_interrupted_ends_the_run(torchrun):
    tests = """
def test_warm(fusion):
    fusion.run(faulty, world_size=2)

@pytest.mark.fusion_timeout(10)
def test_stuck(fusion):
    def stuck(env):
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        return faulty(env, "hang")
    fusion.run(stuck, world_size=2)
"""
    result = torchrun(2, tests)
    assert result.ret == 1
    result.stderr.fnmatch_lines(["FAILED test_ranks.py::test_stuck", "rank at fault: 1"])


@pytest.mark.extended
def test_the_time_limit_holds_when_every_rank_is_stuck_with_the_gil(torchrun):
    tests = """
@pytest.mark.fusion_timeout(2)
def test_stuck(fusion):
    def stuck(env):
        import ctypes
        ctypes.PyDLL(None).sleep(3600)
    fusion.run(stuck, world_size=2)
"""
    result = torchrun(2, tests)
    assert result.ret == 1
    result.stderr.fnmatch_lines(
        ["FAILED test_ranks.py::test_stuck", "timed out after 2 s: rank ? is stuck in the workload"]
    )
    assert "in stuck" in result.stderr.str()


def test_ranks_that_sat_out_a_test_can_use_symmetric_memory(torchrun, target):
    if target != "cuda":
        pytest.skip("needs --require-gpu")
    tests = """
from fixtures.defects.seams import async_tensor_parallel

@pytest.mark.fusion_timeout(60)
@pytest.mark.parametrize("size", [2, 4])
def test(fusion, size):
    assert fusion.run(async_tensor_parallel, world_size=size).matches_eager
"""
    torchrun(4, tests).assert_outcomes(passed=2)


def test_the_described_gpu_works_too(torchrun):
    tests = "def test(fusion): assert fusion.run(faulty, world_size=2).ranks[1].rank == 1"
    torchrun(2, tests, "--fusion-target=h100").assert_outcomes(passed=1)


@pytest.mark.extended
def test_two_nodes(project, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")
    project.makeconftest(CONFTEST)
    project.makepyfile(
        PRELUDE + "def test(fusion): assert fusion.run(faulty, world_size=4).matches_eager"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"),
    ]
    nodes = [
        subprocess.Popen(
            [*command, f"--rdzv-conf=is_host={node == 0}", "-m", "pytest", "--fusion-target=cpu"],
            stdout=subprocess.PIPE,
            text=True,
        )
        for node in range(2)
    ]
    outputs = [node.communicate(timeout=600)[0] for node in nodes]
    assert sorted(output.count("1 passed") for output in outputs) == [0, 1]
    assert [file.read_text() for file in project.path.glob("status*")] == ["0"] * 4
