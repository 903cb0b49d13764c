"""Run a command with fusecheck and a given torch release: `with_torch.py 2.9 pytest suites`.

Needs only Python. Each environment takes about 6 GB, so it is kept in the user's cache folder
(`FUSECHECK_ENVS` moves it) and reused.
"""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusecheck"
ENVIRONMENTS = Path(os.environ.get("FUSECHECK_ENVS") or CACHE / "envs")


def find_uv() -> str:
    own = ENVIRONMENTS / "uv" / "bin" / "uv"
    if own.exists():
        return str(own)
    if installed := shutil.which("uv"):
        return installed
    venv.create(own.parents[1], with_pip=True)
    subprocess.run([own.with_name("python"), "-m", "pip", "install", "--quiet", "uv"], check=True)
    return str(own)


def prepare(release: str) -> Path:
    folder, uv = ENVIRONMENTS / f"torch-{release}", find_uv()
    python = folder / "bin" / "python"
    if not python.exists():
        print(f"installing torch {release} in {folder}", file=sys.stderr)
        subprocess.run(
            [uv, "venv", "--quiet", "--clear", "--python", sys.executable, folder], check=True
        )
    # Every time, since the environment may last have served another checkout. Without bytecode,
    # each rank would spend most of its start compiling torch's source.
    install = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", str(python)]
    subprocess.run(
        [*install, f"torch=={release}.*", "--editable", ".[dev]"], check=True, cwd=CHECKOUT
    )
    return folder


def main(arguments: list[str]) -> None:
    if len(arguments) < 2 or not re.fullmatch(r"\d+\.\d+", arguments[0]):
        sys.exit("usage: with_torch.py RELEASE COMMAND [ARGUMENT]...   (RELEASE is like 2.9)")
    release, *command = arguments
    try:
        folder = prepare(release)
        os.environ.update(
            VIRTUAL_ENV=str(folder), PATH=f"{folder}/bin{os.pathsep}{os.environ['PATH']}"
        )
        os.execvp(command[0], command)
    except subprocess.CalledProcessError:
        sys.exit(f"could not install torch {release}: see the message above")
    except FileNotFoundError:
        sys.exit(f"there is no command {command[0]!r}")


if __name__ == "__main__":
    main(sys.argv[1:])
