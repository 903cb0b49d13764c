"""The release matrix. `nox --list` shows the sessions, and docs/releases.md explains them."""

import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))
from scripts.matrix import CHECKOUT, DEFAULT, ENVIRONMENTS, PACKAGES, RELEASES

nox.needs_version = ">=2024.4.15"
nox.options.envdir = str(ENVIRONMENTS)
nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
# By file, since a file's tests share compiled plans and warm ranks.
PARALLEL = ("--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile")


def add_session(name: str, packages: Sequence[str], extras: str, tests: str, about: str) -> None:
    def suites(session: nox.Session) -> None:
        # Every time, since the environment may last have served another checkout. Without bytecode,
        # each rank would spend most of its start compiling torch's source.
        session.install("--compile-bytecode", *packages, "--editable", f".{extras}")
        if session.posargs == ["--print-environment"]:  # For scripts/with_torch.py.
            print(session.virtualenv.location)
        else:
            session.run("pytest", tests, *PARALLEL, *session.posargs)

    suites.__doc__ = f"Run {about}. pytest gets what follows `--`."
    nox.session(suites, name=name)


for release in os.environ.get("FUSECHECK_RELEASES", "").replace(",", " ").split() or RELEASES:
    about = f"the regression suites on torch {release}"
    add_session(
        f"torch-{release}", [f"torch=={release}.*"], "[dev]", "--ignore=suites/harness", about
    )
for name, packages in PACKAGES.items():
    package, _, release = name.partition("-")
    about = f"the regression suite of {package} {release}"
    add_session(name, packages, "", f"suites/test_{package}.py", about)


@nox.session(default=False, venv_backend="none")
def defects(session: nox.Session) -> None:
    """Print which defect each release has. `-- --write` updates the manual."""
    command = [sys.executable, "-m", "scripts.defect_table", *session.posargs]
    session.run(*command, env={"PYTHONPATH": str(CHECKOUT / "harness")})


@nox.session(default=False, reuse_venv=False, venv_params=["--seed"])
@nox.parametrize("source", ["wheel", "git"], ids=["wheel", "git"])
def install(session: nox.Session, source: str) -> None:
    """Install with pip as a user would, and follow the quick start outside the checkout."""
    session.env.update(PYTHONPATH=None, PYTHONDONTWRITEBYTECODE=None, CI=None)
    session.install(f"torch=={DEFAULT}.*")  # The rest comes from what the package declares.
    with tempfile.TemporaryDirectory() as scratch:
        package = f"git+{CHECKOUT.as_uri()}"
        if source == "wheel":
            session.run("uv", "build", "--quiet", "--out-dir", scratch, external=True)
            package = str(next(Path(scratch).glob("*.whl")))
        session.run("python", "-m", "pip", "install", "--quiet", package)
        repository = Path(scratch, "repository")
        repository.mkdir()
        # An empty cache, so that the driver's stand-in is built from the installed source.
        session.env["XDG_CACHE_HOME"] = f"{scratch}/cache"
        with session.chdir(repository):
            _follow_quick_start(session)


def _follow_quick_start(session: nox.Session) -> None:
    session.run("fusecheck", "init")
    session.run("pytest", "-q", "--update-golden")
    session.run("pytest", "-q", "--fusion-html=plans.html")
    test = Path("tests/test_fusion.py")
    test.write_text(test.read_text().replace("normed.clamp", "normed.flip(0).clamp"))
    said = session.run("pytest", "-q", success_codes=[1], silent=True)
    if "opposite directions" not in str(said):
        session.error(f"the split kernel did not fail with its reason:\n{said}")
