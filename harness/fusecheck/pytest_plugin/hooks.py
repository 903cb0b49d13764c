"""The pytest plugin: options, markers and the `fusion` fixture.

Every pytest run loads it, so the rest of fusecheck is imported only once a run asks for it.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from ..common.errors import UsageError
from ..common.settings import DEFAULT_TIMEOUT, seconds
from . import shared_flags
from .startup import Startup

if TYPE_CHECKING:
    from .fixture import Fusion

_STARTUP = pytest.StashKey[Startup]()
_STARTING_OPTIONS = (
    "target",
    "html",
    "require_gpu",
    "update_golden",
    "prune_golden",
    "golden_summary",
)


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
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
    # Through a conftest's `pytest_plugins`, we come too late for the next hook.
    names = (getattr(plugin, "__name__", "") for plugin in pluginmanager.get_plugins())
    shared_flags.add_options(parser, any(name.endswith("conftest") for name in names))


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, Any, Any]:
    tests, values = early_config.known_args_namespace.file_or_dir, shared_flags.path_values(args)
    tests[:] = [path for path in tests if path not in values]
    result = yield
    args[:] = shared_flags.spelled_out(args, parser)
    return result


# This runs first, so that torchrun's other ranks can turn off reports before pytest sets them up.
@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "fusion_timeout(seconds): the limit for each fusion.run")
    if sys.platform != "linux":
        return
    try:
        config.stash[_STARTUP] = startup = Startup(config)
        config.pluginmanager.register(startup, "fusecheck-startup")
        asked = any(config.getoption(f"fusion_{name}") for name in _STARTING_OPTIONS)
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
