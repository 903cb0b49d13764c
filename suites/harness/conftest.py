import os
import sys
from pathlib import Path

import pytest

import fusecheck
from fusecheck import runner
from fusecheck.common.files import cache_folder

ROOT = Path(__file__).parents[2]
CACHE = cache_folder().parent


def pytest_itemcollected(item):
    if not any(map(item.get_closest_marker, ("slow", "starts_ranks"))):
        item.add_marker("quick")


@pytest.fixture
def project(pytester, monkeypatch):
    """An empty project in which pytest, torchrun and the CLI find fusecheck as a user's would."""
    paths = [str(Path(fusecheck.__file__).parents[1]), str(ROOT), os.environ.get("PYTHONPATH")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(CACHE))  # pytester has moved HOME.
    monkeypatch.setenv("COLUMNS", "200")
    for name in ("EXPECTTEST_ACCEPT", "PYTEST_XDIST_WORKER", "CI"):
        monkeypatch.delenv(name, raising=False)
    pytester.makeini("[pytest]\naddopts = -p fusecheck.plugin -p no:random_order")
    return pytester


@pytest.fixture
def warm_rank(h100, monkeypatch):
    """Commands that run in this process borrow the rank of `h100`, and so start none."""
    ranks = h100._ranks()
    monkeypatch.setattr(ranks, "close", lambda: None)
    monkeypatch.setattr(runner, "WarmRanks", lambda *arguments: ranks)


@pytest.fixture
def command(project):
    return lambda *args: project.run(sys.executable, "-m", "fusecheck", *map(str, args))
