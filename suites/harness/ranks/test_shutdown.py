"""However pytest ends, no rank outlives it. And nothing that it starts listens beyond loopback."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from fusecheck.ranks.leases import GpuPool

pytestmark = pytest.mark.starts_ranks

TEST = """
import os, pathlib, subprocess
from fixtures.defects.faulty_ranks import faulty

def stubborn(env):
    subprocess.Popen(["sleep", "600"])
    return faulty(env, "ignores_sigterm", stamp="stamp")

def test_stuck(fusion):
    pathlib.Path("pytest-pid").write_text(str(os.getpid()))
    fusion.run(stubborn, world_size=2)
"""


def listeners(processes):
    links = [link for process in processes for link in process.net_connections("inet")]
    return {link.laddr.ip for link in links if link.status == psutil.CONN_LISTEN}


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("victim", "how"),
    [
        ("pytest", signal.SIGINT),
        ("pytest", signal.SIGTERM),
        ("pytest", signal.SIGKILL),
        ("xdist", signal.SIGINT),
        ("xdist", signal.SIGKILL),
        ("xdist worker", signal.SIGKILL),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_no_rank_survives(project, pytestconfig, monkeypatch, victim, how):
    target = "cuda" if pytestconfig.getoption("fusion_require_gpu") else "cpu"
    leases = project.path / "leases"
    monkeypatch.setenv("FUSECHECK_LEASE_DIR", str(leases))
    project.makepyfile(TEST)
    options = ["-n", "1", "--max-worker-restart=0"] if victim != "pytest" else []
    command = [sys.executable, "-m", "pytest", f"--fusion-target={target}", *options]
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as run:
        while not (project.path / "stamp").exists():
            assert run.poll() is None
            time.sleep(0.1)
        tester = psutil.Process(int((project.path / "pytest-pid").read_text()))
        started = tester.children(recursive=True)
        assert sum(process.name() == "sleep" for process in started) == 2
        assert listeners(started) == {"127.0.0.1"}

        (tester if victim == "xdist worker" else run).send_signal(how)
        deadline = time.monotonic() + 5
        while any(map(is_alive, started)) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert [process.cmdline() for process in started if is_alive(process)] == []
    for held in leases.glob("gpu-*"):
        assert GpuPool([held.name.removeprefix("gpu-")], leases)._try(1, None)
