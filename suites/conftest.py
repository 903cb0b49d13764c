import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from fusecheck import Runner
from suites.targets import is_described


@pytest.fixture
def sizes(fusion):
    """The model's real sizes, except on the CPU, where its matmuls would take minutes."""
    return {"hidden": 512} if fusion.target == "cpu" else {}


@pytest.fixture
def on_gpu(fusion):
    """Whether Triton kernels are generated. The C++ backend has other defects."""
    return fusion.target != "cpu"


@pytest.fixture
def needs_triton(on_gpu):
    if not on_gpu:
        pytest.skip("concerns Triton's kernels")


@pytest.fixture
def run_checked(fusion):
    """Runs a workload under the fixed scheduler, in the interpreter if there is no GPU."""

    def run(workload, config=None, **params):
        plan = fusion.run(
            workload,
            params=params,
            config=config,
            scheduler="fixed",
            interpret=is_described(fusion),
        )
        assert plan.matches_eager
        return plan

    return run


@pytest.fixture(scope="session")
def cpu():
    """Real ranks whatever the run's target is."""
    with Runner("cpu") as runner:
        yield runner


@pytest.fixture(scope="session")
def h100():
    with Runner("h100") as runner:
        yield runner


def pytest_runtest_setup(item):
    if item.get_closest_marker("starts_ranks") and "TORCHELASTIC_RUN_ID" in os.environ:
        pytest.skip("starts processes of its own, which every one of torchrun's ranks would repeat")


@pytest.fixture
def server():
    """Stands for a service on the network. It notes each request's method, and has nothing."""

    class Handler(BaseHTTPRequestHandler):
        def parse_request(self):
            super().parse_request()
            listening.methods.append(self.command)
            self.send_error(404)

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as listening:
        listening.methods, listening.url = [], f"http://127.0.0.1:{listening.server_port}"
        threading.Thread(target=listening.serve_forever).start()
        yield listening
        listening.shutdown()
