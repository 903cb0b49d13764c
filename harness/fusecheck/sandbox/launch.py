"""Calling a function in a sandbox, from a process that is not itself traced or a tracer."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from ..common.errors import FusecheckError
from .allowed import Allowed, caches, hub_cache
from .changes import HeldBack

Result = TypeVar("Result")
# The working directory stays off the import path, since the user's modules could shadow Python's.
_START = (
    "import sys; _, folder, caller, *sys.path[:] = sys.argv; from pathlib import Path; "
    f"from {__package__}.tracer import main; main(Path(folder), int(caller))"
)


def call_sandboxed(
    function: Callable[[], Result], scratch: Path, allow_writes: Sequence[Path]
) -> tuple[Result, list[HeldBack]]:
    """`function` must pickle. It may write to `scratch`, which is removed if the caller dies."""
    if any(path.resolve() == Path("/") for path in allow_writes):
        return function(), []
    scratch = scratch.resolve()
    folder = scratch / "sandbox"
    folder.mkdir()
    allowed = Allowed([scratch, *allow_writes, *caches(os.environ)], hub_cache(os.environ))
    (folder / "request").write_bytes(pickle.dumps((function, allowed, str(scratch))))
    path = [*filter(None, sys.path), str(Path(__file__).parents[2])]
    command = [sys.executable, "-c", _START, str(folder), str(os.getpid()), *path]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True) as tracer:
        try:
            tracer.wait()
        finally:
            tracer.terminate()
            tracer.wait()
    try:
        outcome, changes = (pickle.loads((folder / x).read_bytes()) for x in ("outcome", "changes"))
    except (OSError, EOFError):
        status = tracer.returncode
        raise FusecheckError(f"the program's sandbox ended early, with status {status}") from None
    if isinstance(outcome, FusecheckError):
        raise outcome
    return outcome, changes
