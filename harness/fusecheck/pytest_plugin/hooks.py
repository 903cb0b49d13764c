"""The pytest plugin: options, markers and the `fusion` fixture.

Every pytest run loads it, so the rest of fusecheck is imported only once a run asks for it.
"""

from __future__ import annotations

import argparse
import os
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

import pytest

from ..common.errors import UsageError
from ..common.settings import DEFAULT_TIMEOUT, seconds
from .startup import Startup

if TYPE_CHECKING:
    from .fixture import Fusion

_STARTUP = pytest.StashKey[Startup]()
_STARTING_OPTIONS = ["fusion_target", "fusion_html", "require_gpu"]
_STARTING_OPTIONS += ["update_golden", "prune_golden", "golden_summary"]


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("fusecheck").addoption
    add("--fusion-target", metavar="TARGET", help="default: cuda if there is a GPU, else h100")
    add(
        "--fusion-timeout",
        type=seconds,
        metavar="SECONDS",
        help=f"the limit for each fusion.run, once its ranks are up (default: {DEFAULT_TIMEOUT:g})",
    )
    add(
        "--fusion-all-ranks",
        action=argparse.BooleanOptionalAction,
        help="on a described GPU, capture every rank",
    )
    add("--update-golden", action="store_true", help="accept golden files and inline expectations")
    add("--prune-golden", action="store_true", help="after a complete pass, remove unused plans")
    add("--write-in-ci", action="store_true", help="write golden files although CI is set")
    add("--golden-summary", metavar="PATH", help="write the run's changed plans as Markdown")
    add("--require-gpu", action="store_true", help="stop with an error if there is no usable GPU")
    # pytest-html has the shorter name, if it is there.
    names = ["--fusion-html"] if find_spec("pytest_html") else ["--fusion-html", "--html"]
    add(*names, metavar="PATH", help="write the tests' plans as one page")


# First, so that torchrun's other ranks can turn off the reports that pytest is about to set up.
@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "fusion_timeout(seconds): the limit for each fusion.run")
    if sys.platform != "linux":
        return
    try:
        config.stash[_STARTUP] = startup = Startup(config)
        config.pluginmanager.register(startup, "fusecheck-startup")
        asked = any(map(config.getoption, _STARTING_OPTIONS))
        if asked or "TORCHELASTIC_RUN_ID" in os.environ:
            startup.session()
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None


@pytest.fixture
def fusion(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Fusion:
    """Runs workloads, and checks their plans against golden files."""
    if _STARTUP not in request.config.stash:
        pytest.fail("fusecheck runs on Linux only", pytrace=False)
    from .fixture import Fusion

    try:
        session = request.config.stash[_STARTUP].session()
    except UsageError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    return Fusion(session, request.node, lambda: tmp_path_factory.mktemp("fusecheck"))
