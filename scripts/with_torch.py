"""Run a command with fusecheck and a given torch release: `with_torch.py 2.9 pytest suites`.

In place of a torch release, `vllm-0.11` or another name in `matrix.PACKAGES` gives that package
with its torch. Needs only Python. The environment is that of a nox session, made on first use.
"""

import os
import re
import subprocess
import sys
import venv
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from scripts.matrix import CHECKOUT, ENVIRONMENTS, PACKAGES


def find_nox() -> Path:
    """Our own, since one on the PATH may be too old or come without uv."""
    nox = ENVIRONMENTS / "nox" / "bin" / "nox"
    if not nox.exists():
        venv.create(nox.parents[1], clear=True, symlinks=True, with_pip=True)
        subprocess.run([nox.with_name("pip"), "install", "--quiet", "nox[uv]"], check=True)
    return nox


def session_of(release: str) -> str:
    return release if release in PACKAGES else f"torch-{release}"


def prepare(release: str) -> Path:
    """The environment, as nox reports it: nox chooses the folder's name."""
    session = session_of(release)
    if not (ENVIRONMENTS / session.replace(".", "-")).exists():
        print(f"installing {session.replace('-', ' ')} in {ENVIRONMENTS}", file=sys.stderr)
    done = subprocess.run(
        [find_nox(), "--session", session, "--", "--print-environment"],
        env=os.environ | {"FUSECHECK_RELEASES": "" if release in PACKAGES else release},
        cwd=CHECKOUT,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.stderr.write(done.stdout + done.stderr)
    done.check_returncode()
    return Path(done.stdout.splitlines()[-1])


def main(arguments: list[str]) -> None:
    if len(arguments) < 2 or not (
        arguments[0] in PACKAGES or re.fullmatch(r"\d+\.\d+", arguments[0])
    ):
        sys.exit(
            "usage: with_torch.py RELEASE COMMAND [ARGUMENT]...\n"
            f"RELEASE is like 2.9, or one of {', '.join(PACKAGES)}"
        )
    release, *command = arguments
    try:
        folder = prepare(release)
        os.environ.update(
            VIRTUAL_ENV=str(folder), PATH=f"{folder}/bin{os.pathsep}{os.environ['PATH']}"
        )
        os.execvp(command[0], command)
    except subprocess.CalledProcessError:
        sys.exit(
            f"could not install {session_of(release).replace('-', ' ')}: see the message above"
        )
    except FileNotFoundError:
        sys.exit(f"there is no command {command[0]!r}")


if __name__ == "__main__":
    main(sys.argv[1:])
