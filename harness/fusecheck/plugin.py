"""The pytest plugin: options, markers and the `fusion` fixture."""

import sys
from importlib.util import find_spec

import pytest

from .cli.options import seconds
from .errors import UsageError
from .ranks import torchrun
from .runner import DEFAULT_TIMEOUT, Runner
from .targets import TARGETS
from .testing import lifeline
from .testing.fixture import Fusion
from .testing.page import Page
from .testing.session import Session

_SESSION = pytest.StashKey[Session]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("fusecheck").addoption
    add("--fusion-target", choices=TARGETS, help="default: cuda if there is a GPU, else h100")
    add(
        "--fusion-timeout",
        type=seconds,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="the limit for each fusion.run, once its ranks are up (default: %(default)g)",
    )
    add("--fusion-all-ranks", action="store_true", help="on h100, capture every rank")
    add("--update-golden", action="store_true", help="accept golden files and inline expectations")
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
    target, require_gpu = config.getoption("fusion_target"), config.getoption("require_gpu")
    try:
        if place := torchrun.claim():
            from .testing.joint import join

            session = join(config, place, target, require_gpu)
        else:
            session = Session(config, Runner(target, require_gpu=require_gpu))
        if target or require_gpu:
            session.runner.target  # noqa: B018  (A missing GPU should stop the run at once.)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    config.stash[_SESSION] = session
    config.pluginmanager.register(session, "fusecheck-session")
    config.pluginmanager.register(lifeline.Lifeline(), "fusecheck-lifeline")
    if page := config.getoption("fusion_html"):
        writes = session.writes and not hasattr(config, "workerinput")
        config.pluginmanager.register(Page(config.invocation_params.dir / page, writes))
    lifeline.hold(config, session.runner.kill)


@pytest.fixture
def fusion(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Fusion:
    """Runs workloads, and checks their plans against golden files."""
    if _SESSION not in request.config.stash:
        pytest.fail("fusecheck runs on Linux only", pytrace=False)
    session = request.config.stash[_SESSION]
    return Fusion(session, request.node, lambda: tmp_path_factory.mktemp("fusecheck"))
